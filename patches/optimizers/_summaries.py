"""Small values that change when an optimizer's do, made with no copy of its state and no collective."""

import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

PLAIN = bool | int | float | complex | str | torch.dtype | torch.device | None
_SUMMABLE = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128)
_COUNTABLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_NOT_HELPERS = (
    torch.Tensor | torch.nn.Module | type | types.ModuleType | types.FunctionType | types.MethodType
)


@dataclass(frozen=True)
class Identity:
    """Stands for a value that cannot be compared, which it keeps alive so that its address stays taken."""

    address: int
    value: Any = field(compare=False)


@dataclass(frozen=True)
class TensorSummary:
    size: int
    # In hexadecimal, so that NaN equals itself.
    total: str
    norm: str

    @property
    def is_zero(self) -> bool:
        return self.size > 0 and not float.fromhex(self.norm)


def is_helper(value: Any) -> bool:
    """An object in which an optimizer may keep a part of its state, such as a projector."""
    return hasattr(value, "__dict__") and not isinstance(value, _NOT_HELPERS)


def leaves(value: Any) -> Iterator[Any]:
    """What lies within containers, and within tensors that wrap others."""
    if isinstance(value, Mapping):
        for member in value.values():
            yield from leaves(member)
    elif isinstance(value, list | tuple | deque):
        for member in value:
            yield from leaves(member)
    elif isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        parts = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        yield from leaves([part for part in parts if isinstance(part, torch.Tensor)])
    else:
        yield value


def _summarize_leaf(leaf: Any, *, follows_objects: bool = True) -> Any:
    if isinstance(leaf, PLAIN):
        return repr(leaf)
    if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout == torch.strided and not leaf.is_meta:
        values = leaf.detach()
        if values.dtype in _SUMMABLE:
            wide = torch.promote_types(values.dtype, torch.float32)
            total, norm = values.sum(dtype=wide).real, torch.linalg.vector_norm(values, dtype=wide)
            return TensorSummary(values.numel(), float(total).hex(), float(norm).hex())
        if values.dtype in _COUNTABLE:
            total, norm = values.sum(), values.count_nonzero()
            return TensorSummary(values.numel(), float(total).hex(), float(norm).hex())
    if follows_objects and is_helper(leaf):
        return type(leaf), [_summarize_leaf(part, follows_objects=False) for part in leaves(vars(leaf))]
    return Identity(id(leaf), leaf), versions(leaf)


def summarize(value: Any) -> list[Any]:
    return [_summarize_leaf(leaf) for leaf in leaves(value)]


def versions(value: Any) -> list[int]:
    """Counts that rise with each write in place."""
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
