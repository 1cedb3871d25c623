"""Put a function around one module's `forward`, and leave its class, its names and its signature alone."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


class Forward:
    """Training steps go to `instead(args, kwargs)`. Other calls, and copies of the module, run as before."""

    def __init__(self, module: nn.Module, instead: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self.module = module
        self._earlier = vars(module).get("forward")
        # Under the user's `torch.compile`, this keeps the parts apart.
        self._instead: Any = torch.compiler.disable(instead)

        @functools.wraps(getattr(module.forward, "__func__", module.forward))
        def forward(called: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if called is self.module and self._instead and is_training(called):
                return self._instead(args, kwargs)
            return self.original(called)(*args, **kwargs)

        if not isinstance(module.forward, types.MethodType):
            forward.__wrapped__ = type(module).forward  # type: ignore[attr-defined]
        self._ours = module.forward = types.MethodType(forward, module)
        vars(module)["_replicate_for_data_parallel"] = types.MethodType(_replicate_for_data_parallel, module)

    def original(self, module: nn.Module | None = None) -> Callable[..., Any]:
        module = self.module if module is None else module
        if self._earlier is not None and module is self.module:
            return self._earlier
        # Looked up at each call, since FSDP2 changes a module's class.
        return types.MethodType(getattr(self._earlier, "__func__", type(module).forward), module)

    def put_back(self) -> None:
        """`train()` deletes the `forward` of a pretrained model's norms, unless it has a kernel for them."""
        if self._instead and "forward" not in vars(self.module):
            self._earlier, self.module.forward = None, self._ours

    def remove(self) -> None:
        """Under a later wrapper, such as Accelerate's for autocast, ours stays and does nothing."""
        self._instead = None
        del self.module._replicate_for_data_parallel
        if vars(self.module).get("forward") is self._ours:
            del self.module.forward
            if self._earlier is not None:
                self.module.forward = self._earlier


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """A replica would call the original's `forward`, on the wrong device."""
    raise RuntimeError(
        "compat.huggingface does not support nn.DataParallel, which Trainer uses when one process sees "
        "several GPUs: start the job with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
    )
