"""After a forward with no backward, FSDP2 goes on using gathered weights whose shards have since changed.

The root, and any module that does not reshard after its forward, stays gathered until a backward. So an EMA
teacher never moves, and an evaluation between backward and optimizer step hides that step from the next
forward.

We gather again only if the shards were written, and all ranks must agree on that without talking. They do on
DTensor's in-place ops, which every rank runs. Version counters miss those that are `foreach`, fused or
through `.data`, so while such weights exist we look at each in-place op. A write to `to_local()` may be one
rank's alone: for that we warn.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered, unmended
from compat.patches import _dtensor
from compat.patches.data_parallel._fsdp_probe import ones_linear, shard

_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"


@dataclass
class _Watch:
    """The shards of a group that stays gathered, as they were after its forward."""

    memories: set[int]
    versions: list[int]
    local_versions: list[int]
    is_written: bool = False


_watches: "weakref.WeakKeyDictionary[Any, _Watch]" = weakref.WeakKeyDictionary()


def _memory(tensor: Any) -> int:
    """The same for a DTensor, its views and its `.data`."""
    local = getattr(tensor, "_local_tensor", tensor)
    is_plain = type(local) is torch.Tensor and local.layout is torch.strided
    return int(local.untyped_storage()._cdata) if is_plain else id(local)


def _versions(tensors: list[Any]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _look_at(group: Any) -> _Watch:
    shards = [parameter.sharded_param for parameter in group.fsdp_params]
    return _Watch(set(map(_memory, shards)), _versions(shards), _versions([s._local_tensor for s in shards]))


def _in_place_ops() -> list[Any]:
    propagator = _dtensor.dispatcher().sharding_propagator
    tables = ("op_strategy_funcs", "op_single_dim_strategy_funcs", "op_to_rules")
    ops = [op for table in tables for op in getattr(propagator, table, ())]
    return [op for op in ops if isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable]


@_dtensor.never_compiled
def _see_write(op: Any, args: Any, kwargs: Any) -> Any:
    target = kwargs.get("out", args[0])
    written = set(map(_memory, target if isinstance(target, list | tuple) else [target]))
    for watch in list(_watches.values()):
        watch.is_written = watch.is_written or not watch.memories.isdisjoint(written)
    if all(watch.is_written for watch in list(_watches.values())):
        _dtensor.remove_handler(_see_write)
    return _dtensor.run_unhandled(op, args, kwargs)


def _watch_if_left_gathered(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(self, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling() or self.is_sharded or self in _watches:
        return output
    if not torch.is_grad_enabled() or not any(p.sharded_param.requires_grad for p in self.fsdp_params):
        if all(watch.is_written for watch in list(_watches.values())):
            _dtensor.add_handler(_in_place_ops(), _see_write)
        _watches[self] = _look_at(self)
    return output


def _stop_watching(original: Callable[..., None], self: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and self in _watches:
        del _watches[self]
        if not _watches:
            _dtensor.remove_handler(_see_write)
    original(self)


def _gather_again_if_written(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    watch = None if torch.compiler.is_dynamo_compiling() else _watches.get(self)
    # A backward needs the weights of its forward.
    if watch and self._all_gather_result is None and torch._C._current_graph_task_id() == -1:
        now = _look_at(self)
        if watch.is_written or now.versions != watch.versions:
            self._to_sharded()
            mattered("fsdp_stale_weights", "FSDP2 would have used gathered weights whose shards had changed")
        elif now.local_versions != watch.local_versions:
            unmended(
                "fsdp_stale_weights",
                "this rank wrote to local shards while FSDP2 kept their gathered weights, which it goes on "
                "using. Call reshard() on the module on every rank, or write to the DTensors themselves",
            )
    original(self, *args, **kwargs)


def _stop() -> None:
    _watches.clear()
    _dtensor.remove_handler(_see_write)


def _probe() -> torch.Tensor:
    teacher = shard(ones_linear())
    shards = list(teacher.parameters())
    with torch.no_grad():
        teacher(torch.ones(2))
        torch._foreach_mul_(shards, 0.5)
        return teacher(torch.ones(2))  # type: ignore[no-any-return]


PATCH = Patch(
    name="fsdp_stale_weights",
    summary="After a no_grad forward, FSDP2 keeps using gathered weights whose shards have changed",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/144289",
    edits=(
        Wrap(f"{_GROUP}.post_forward", _watch_if_left_gathered),
        Wrap(f"{_GROUP}._to_sharded", _stop_watching),
        Wrap(f"{_GROUP}.unshard", _gather_again_if_written),
    ),
    on_revert=_stop,
    probe=Probe(_probe, [1.0, 1.0], ranks=1),
)
