"""`AttributeError: 'Tensor' object has no attribute 'rename'`, or `names`, in code that names no dimension.

Torch 2.13 removed named tensors. Much code only strips names before some call, or checks that there are none,
and that works again. A call that gives a dimension a name raises, and says that the feature is gone. So does
any `names=` for a function that makes a tensor, with torch's own error.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from compat._engine.declaration import Patch, Probe, Provide


class _Names:
    """A job can still give a tensor an attribute of this name."""

    def __get__(self, tensor: Tensor | None, kind: Any = None) -> Any:
        # `torch.overrides` takes whatever is on the class for a function or a property.
        return property(self.__get__) if tensor is None else vars(tensor).get("names", (None,) * tensor.dim())

    def __set__(self, tensor: Tensor, names: Any) -> None:
        vars(tensor)["names"] = names
        if names is None:
            self.__delete__(tensor)

    def __delete__(self, tensor: Tensor) -> None:
        vars(tensor).pop("names", None)


def _refuse_names(tensor: Tensor, names: tuple[Any, ...], renamed: dict[str, Any]) -> None:
    if renamed or any(name not in (None, Ellipsis, "...") for name in names):
        raise RuntimeError(f"torch {torch.__version__} has no named tensors, so names can only be None")
    if names != (None,) and all(name is None for name in names) and len(names) != tensor.dim():
        raise RuntimeError(f"got {len(names)} names for a tensor with {tensor.dim()} dimensions")


def rename_(self: Tensor, *names: Any, **renamed: Any) -> Tensor:
    _refuse_names(self, names or (None,), renamed)
    return self


def rename(self: Tensor, *names: Any, **renamed: Any) -> Tensor:
    return rename_(self, *names, **renamed)[...]


def refine_names(self: Tensor, *names: Any) -> Tensor:
    return rename(self, *names)


def has_names(self: Tensor) -> bool:
    return False


def _itself(function: Any) -> Any:
    return function


def _probe() -> list[Any]:
    tensor = torch.ones(2, 1)
    return [tensor.names, tensor.rename(None).shape]


PATCH = Patch(
    name="unnamed_tensors",
    summary="Tensors have no names or rename, even for code that only strips names",
    range=">=2.13",
    upstream="https://github.com/pytorch/pytorch/pull/173895",
    edits=(
        Provide("torch:Tensor.names", _Names),
        *(
            Provide(f"torch:Tensor.{each.__name__}", functools.partial(_itself, each))
            for each in (has_names, refine_names, rename, rename_)
        ),
    ),
    probe=Probe(_probe, [[None, None], [2, 1]]),
)
