"""For an op of ours that runs other code."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def key_of(module: nn.Module) -> Tensor:
    """An op takes no module, and a number would tie the graph to one block."""
    _modules[id(module)] = module
    key = torch.tensor(id(module), device="cpu")
    vars(key.untyped_storage())["module"] = module  # for a backward that outlives the model
    return key


def module_of(key: Tensor) -> nn.Module:
    return _modules[int(key)]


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
