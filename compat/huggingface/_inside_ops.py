"""For an op of ours that runs other code."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def key_of(value: Any) -> Tensor:
    """An op takes no module or other object, and a number would tie the graph to one block."""
    _objects[id(value)] = value
    key = torch.tensor(id(value), device="cpu")
    vars(key.untyped_storage())["object"] = value  # for a backward that outlives the model
    return key


def behind(key: Tensor) -> Any:
    return _objects[int(key)]


@contextlib.contextmanager
def as_outside_an_op(device: torch.device) -> Iterator[None]:
    """Torch switches autograd off inside an op, and leaves autocast on. Gradients start off here."""
    keys, switch = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        switch(keys.AutogradFunctionality, False),
        switch(keys.ADInplaceOrView, False),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield
