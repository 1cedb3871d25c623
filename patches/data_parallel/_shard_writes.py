"""Notice writes to the shards of FSDP2 parameters.

Version counters see a write to `to_local()` and a compiled one. They miss DTensor's ops that are `foreach`,
fused or through `.data`, so while any shards are watched we look at each in-place op on a DTensor.
"""

import functools
import weakref
from typing import Any

import torch

from compat.patches import _dtensor


def _memory(tensor: Any) -> int:
    """The same for a DTensor, its views and its `.data`."""
    local = getattr(tensor, "_local_tensor", tensor)
    is_plain = type(local) is torch.Tensor and local.layout is torch.strided
    return int(local.untyped_storage()._cdata) if is_plain else id(local)


class ShardWatch:
    def __init__(self, shards: list[Any]) -> None:
        self._shards, self.saw_op = shards, False
        self._first_versions = self._versions()
        if not _waiting:
            _dtensor.add_handler(_in_place_ops(), _see_write)
        _waiting.add(self)

    def _versions(self) -> list[int]:
        tensors = self._shards + [shard._local_tensor for shard in self._shards]
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]

    @functools.cached_property
    def memories(self) -> set[int]:
        return set(map(_memory, self._shards))

    @property
    def is_written(self) -> bool:
        return self.saw_op or self._versions() != self._first_versions

    def stop(self) -> None:
        _waiting.discard(self)
        if not _waiting:
            _dtensor.remove_handler(_see_write)


# The watches that have yet to see an op.
_waiting: "weakref.WeakSet[ShardWatch]" = weakref.WeakSet()


def _in_place_ops() -> list[Any]:
    propagator = _dtensor.dispatcher().sharding_propagator
    names = ("op_strategy_funcs", "op_single_dim_strategy_funcs", "op_to_rules")
    return _in_place_ops_of(tuple((name, len(getattr(propagator, name, ()))) for name in names))


@functools.lru_cache(maxsize=1)
def _in_place_ops_of(table_sizes: tuple[tuple[str, int], ...]) -> list[Any]:
    propagator = _dtensor.dispatcher().sharding_propagator
    ops = [op for name, _ in table_sizes for op in getattr(propagator, name, ())]
    return [op for op in ops if isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable]


@_dtensor.never_compiled
def _see_write(op: Any, args: Any, kwargs: Any) -> Any:
    target = kwargs.get("out", args[0])
    written = set(map(_memory, target if isinstance(target, list | tuple) else [target]))
    for watch in list(_waiting):
        if not watch.memories.isdisjoint(written):
            watch.saw_op = True
            _waiting.discard(watch)
    if not _waiting:
        _dtensor.remove_handler(_see_write)
    return _dtensor.run_unhandled(op, args, kwargs)
