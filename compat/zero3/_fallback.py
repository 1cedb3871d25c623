"""Weights for code that runs outside any graph: gathered when read, freed with their last reference."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from compat.zero3._ledger import Ledger
from compat.zero3._refusals import unsupported
from compat.zero3._weight import Weight

IN_PLACE = "changing a partitioned parameter in place during forward, where it is only a gathered copy"


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, weight: Weight, fallback: "Fallback") -> torch.Tensor:
        ctx.partitioned_weight, ctx.reduce = weight, fallback.reduce
        return fallback.whole(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None, None]:
        ctx.reduce(ctx.partitioned_weight, grad)
        return None, None, None


class _Kept(NamedTuple):
    tensor: torch.Tensor
    version: int


class _Released(NamedTuple):
    weight: Weight
    dtype: torch.dtype
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class Fallback:
    def __init__(
        self,
        ledger: Ledger,
        gather: Callable[[Weight], torch.Tensor],
        reduce: Callable[[Weight, torch.Tensor], None],
    ) -> None:
        self._ledger, self._gather, self.reduce = ledger, gather, reduce
        self._copies: dict[StorageWeakRef, Weight] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._in_forward = False

    def read(self, weight: Weight) -> torch.Tensor:
        """A differentiable whole weight."""
        tensor = _Read.apply(weight.anchor, weight, self)
        if not weight.resident:
            self.adopt(tensor, weight)
        return tensor

    def whole(self, weight: Weight) -> torch.Tensor:
        if weight.resident:
            return weight.param.data
        tensor = self._gather(weight)
        self._ledger.note_fallback(tensor, weight.id)
        return tensor

    def adopt(self, tensor: torch.Tensor, weight: Weight) -> None:
        """Record that the storage of `tensor` is a copy of `weight`, so backward need not keep it."""
        if not self._in_forward or tensor.is_inference():
            return
        self._copies[StorageWeakRef(tensor.untyped_storage())] = weight
        # Shares the version counter and not the storage.
        witness = tensor.detach()
        witness.data = tensor.new_empty(0)
        self._versions.append((witness, tensor._version))

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """Inside, autograd saves a note in place of each gathered weight."""
        self._in_forward = True
        try:
            if _saved_tensor_hooks_are_free():
                with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                    yield
            else:
                yield
            if any(witness._version != version for witness, version in self._versions):
                raise unsupported(IN_PLACE)
        finally:
            self._in_forward = False
            self._copies.clear()
            self._versions.clear()

    @torch.compiler.disable
    def _pack(self, tensor: torch.Tensor) -> _Kept | _Released:
        weight = self._weight_behind(tensor) if self._copies else None
        if weight is None:
            return _Kept(tensor.detach(), tensor._version)
        return _Released(weight, tensor.dtype, tensor.size(), tensor.stride(), int(tensor.storage_offset()))

    @torch.compiler.disable
    def _unpack(self, saved: _Kept | _Released) -> torch.Tensor:
        if isinstance(saved, _Released):
            whole = self.whole(saved.weight).to(saved.dtype).contiguous()
            return whole.as_strided(saved.size, saved.stride, whole.storage_offset() + saved.offset)
        # Autograd leaves this check to whoever installs hooks.
        if saved.tensor._version != saved.version:
            raise RuntimeError(
                "a tensor needed for gradient computation has been modified by an inplace operation: shape "
                f"{list(saved.tensor.shape)}, saved at version {saved.version}, now {saved.tensor._version}"
            )
        return saved.tensor

    def _weight_behind(self, tensor: torch.Tensor) -> Weight | None:
        """The weight of which `tensor` is a view, or a view of a cast."""
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return None
        if tensor.is_conj() or tensor.is_neg() or not torch._C._has_storage(tensor):
            return None
        weight = self._copies.get(StorageWeakRef(tensor.untyped_storage()))
        if weight is not None:
            return weight if tensor.dtype == weight.dtype else None
        base = tensor if tensor._base is None else tensor._base
        cast = base.grad_fn
        if cast is None or cast.name() != "ToCopyBackward0" or base._version or tensor.dtype != base.dtype:
            return None
        source = cast.next_functions[0][0]
        if source is not None and source.name() == "TBackward0":  # as in `x @ weight.t()` under autocast
            source, base = source.next_functions[0][0], base.detach().t()
        weight = getattr(source, "partitioned_weight", None)
        if weight is None or weight.resident or base.device != weight.device or not base.is_contiguous():
            return None
        return weight


def _saved_tensor_hooks_are_free() -> bool:
    """Only the innermost hooks run, so ours would switch off the caller's checkpointing or offloading."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):  # raises if any are installed
            return True
    except RuntimeError:
        return False
