"""Put a function around one module's `forward`, and leave its class, its names and its signature alone."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from compat.huggingface import _transformers

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_OUR_METHODS = ("_replicate_for_data_parallel", "__getstate__")
_WRAPPER = "_compat_forward"


def is_training(module: nn.Module, *_: Any) -> bool:
    return module.training and torch.is_grad_enabled()


def autocast_device(tensor: Tensor) -> str:
    """Autocast does not know the meta device, on which `fit` runs."""
    return "cpu" if tensor.is_meta else tensor.device.type


def stream_of(args: Args, kwargs: Kwargs) -> Tensor | None:
    """The hidden states that a block, a mixer or a norm is given."""
    first = args[0] if args else kwargs.get("hidden_states")
    return first if isinstance(first, Tensor) and first.ndim > 2 else None


class Forward:
    """Calls that `applies` picks go to `instead`. Other calls, and copies of the module, run as before."""

    def __init__(
        self,
        module: nn.Module,
        instead: Callable[["Forward", Args, Kwargs], Any],
        applies: Callable[[nn.Module, Args, Kwargs], bool] = is_training,
    ) -> None:
        self.module, self._applies = module, applies
        # Under the user's `torch.compile`, this keeps the parts apart.
        self._instead: Any = torch.compiler.disable(instead)
        slot = _transformers.forward_slot(module)
        self._wrap(vars(module).get(slot))
        current = getattr(module, slot)

        @functools.wraps(getattr(current, "__func__", current))
        def forward(called: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if called is self.module and self._instead and self._applies(called, args, kwargs):
                return self._instead(self, args, kwargs)
            if self._earlier is not None and called is self.module:
                return self._earlier(*args, **kwargs)
            # Unbound, as Dynamo cannot trace the making of a method.
            return (self._function or type(called).forward)(called, *args, **kwargs)

        if not isinstance(current, types.MethodType):
            forward.__wrapped__ = type(module).forward  # type: ignore[attr-defined]
        vars(forward)[_WRAPPER] = weakref.ref(self)
        self._ours = vars(module)[slot] = types.MethodType(forward, module)
        vars(module)["_replicate_for_data_parallel"] = types.MethodType(_replicate_for_data_parallel, module)
        vars(module)["__getstate__"] = types.MethodType(lambda copied: self._state_of(copied), module)

    def _state_of(self, module: Any) -> dict[str, Any]:
        """What `copy` and `pickle` take of the module: all but ours."""
        state, kind = {}, cast(Any, type(module))
        for name, value in kind.__getstate__(module).items():
            if name not in _OUR_METHODS and (value is not self._ours or name != "forward" or self._earlier):
                state[name] = self.original() if value is self._ours else value
        return state

    def _wrap(self, earlier: Any) -> None:
        self._earlier, self._function = earlier, getattr(earlier, "__func__", None)

    @property
    def is_outermost(self) -> bool:
        return vars(self.module).get(_transformers.forward_slot(self.module)) is self._ours

    def original(self) -> Callable[..., Any]:
        """The class's is looked up at each call, since FSDP2 changes a module's class."""
        return self._earlier or types.MethodType(type(self.module).forward, self.module)

    def put_back(self) -> None:
        """`train()` and `eval()` delete the `forward` of a module that takes kernels, or bind one there."""
        slot = _transformers.forward_slot(self.module)
        found = vars(self.module).get(slot)
        is_the_classs = getattr(found, "__func__", None) is type(self.module).forward
        if self._instead and (found is None or is_the_classs or _transformers.is_hub_kernel(found)):
            self._wrap(found)
            vars(self.module)[slot] = self._ours

    def remove(self) -> None:
        """Under a later wrapper, such as Accelerate's for autocast, ours stays and does nothing."""
        self._instead, attributes = None, vars(self.module)
        for name in _OUR_METHODS:
            attributes.pop(name, None)
        if self.is_outermost:
            slot = _transformers.forward_slot(self.module)
            if self._earlier is None and slot == "forward":
                del attributes[slot]
            else:
                attributes[slot] = self.original()


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """A replica would call the original's `forward`, on the wrong device."""
    raise RuntimeError(
        "compat.huggingface does not support nn.DataParallel, which Trainer uses when one process sees "
        "several GPUs: start the job with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
    )


def under_ours(module: nn.Module) -> Any:
    """The forward that the module would have without us, and without a device map."""
    found = getattr(module, _transformers.forward_slot(module))
    wrapper = getattr(found, _WRAPPER, lambda: None)()
    return wrapper.original() if wrapper and wrapper.module is module and wrapper.is_outermost else found


def unbound(forward: Any) -> tuple[Callable[..., Any], Args]:
    """A function and its first arguments. Some releases compile again for each new bound method."""
    return (forward.__func__, (forward.__self__,)) if isinstance(forward, types.MethodType) else (forward, ())
