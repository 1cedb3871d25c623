"""Find what some code writes to tensors, also through `.data`, and write the same again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from compat.huggingface._blocks.offload import address


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, on which later ops choose what to save. No one can write to an expanded one."""
    if address(tensor) is None:
        return tensor.clone()
    if 0 in tensor.stride():
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class Contents(NamedTuple):
    """Of a tensor at one moment, as far as they change."""

    # Its `.data`, if that is bound anew.
    data: Tensor | None
    # A copy, if it is written to.
    values: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor, *, is_bound: bool, is_written: bool) -> "Contents":
        return cls(tensor.data if is_bound else None, tensor.detach().clone() if is_written else None)

    def apply(self, tensor: Tensor) -> None:
        if self.data is not None:
            tensor.data = self.data
        if self.values is not None:
            tensor.data.copy_(self.values)


class Writes(TorchDispatchMode):
    """It watches `tensors`. For the weights among them it keeps what they held before."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._data = [each.data if address(each) else None for each in tensors]
        self._versions = [None if each.is_inference() else each._version for each in tensors]
        self._written: dict[int, Tensor | None] = {}
        # To any tensor, watched or not.
        self.has_written = False

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, function._schema
        if schema.is_mutable and torch.Tag.inplace_view not in function.tags:
            self.has_written = True
            given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
            names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
            targets = tree_leaves([given.get(name) for name in names])
            self._note({address(each) for each in targets if isinstance(each, Tensor)})
        return function(*args, **kwargs)

    def _note(self, addresses: set[int | None]) -> None:
        for place, data in enumerate(self._data):
            if data is not None and place not in self._written and address(data) in addresses:
                self._written[place] = (
                    data.clone() if isinstance(self._tensors[place], nn.Parameter) else None
                )

    def changes(self) -> dict[int, tuple[Contents, Contents]]:
        """Before and after, by the tensor's place."""
        found = {}
        for place, tensor in enumerate(self._tensors):
            data, version = self._data[place], self._versions[place]
            is_bound = data is not None and _place_of(data) != _place_of(tensor)
            is_written = place in self._written or (version is not None and version != tensor._version)
            if is_bound or is_written:
                before = Contents(data if is_bound else None, self._written.get(place))
                # An activation's new `.data` may be written to later.
                is_copied = is_written or not isinstance(tensor, nn.Parameter)
                found[place] = before, Contents.of(tensor, is_bound=is_bound, is_written=is_copied)
        return found
