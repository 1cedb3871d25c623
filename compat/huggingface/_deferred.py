"""A large tensor that is computed only if the model's own code needs its values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_Kind = TypeVar("_Kind", bound="Deferred")
NEED_NO_VALUES = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "is_cuda",
    "size",
    "dim",
    "__len__",
    "numel",
    "is_floating_point",
}


def name_of(function: Any) -> str:
    """Of a function, a method or a property's getter."""
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


class Deferred(Tensor):
    """Any use that a subclass does not take over gets the real tensor, so none can give a wrong result."""

    compute: Callable[[], Tensor]
    computed: Tensor | None = None

    @classmethod
    def of(
        cls: type[_Kind],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        compute: Callable[[], Tensor],
    ) -> _Kind:
        deferred: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        deferred.compute = compute
        return deferred

    def value(self) -> Tensor:
        if self.computed is None:
            self.computed = self.compute()
            del self.compute  # and with it the tensors that it read
        return self.computed

    def take_over(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call on this tensor and `args`, or `NotImplemented`."""
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        is_waiting = args and isinstance(args[0], Deferred) and args[0].computed is None
        if is_waiting and (result := args[0].take_over(name, args[1:], kwargs)) is not NotImplemented:
            return result
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = made_real((args, kwargs or {}))
        return function(*args, **kwargs)


def replaced(kind: type[_Kind], by: Callable[[_Kind], Any], values: Any) -> Any:
    """Containers that hold none are not rebuilt: a block may write to one, for the next to read."""

    def holds_none(value: Any) -> bool:
        return not any(isinstance(each, kind) for each in tree_leaves(value))

    return tree_map_only(kind, by, values, is_leaf=holds_none)


def made_real(values: Any) -> Any:
    return replaced(Deferred, lambda each: each.value(), values)
