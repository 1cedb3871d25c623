"""Makes `module.weight` gather for the length of a pass. Between passes the modules are as they were."""

import functools
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._guards import CompileContext

from compat.zero3._deepspeed import (
    ParameterDict,
    is_zero3_parameter,
    owner_of,
    stop_gathering_on_lookup,
    zero3_linear,
)
from compat.zero3._directory import supplier_of
from compat.zero3._ops import gather
from compat.zero3._refusals import unsupported
from compat.zero3._weight import Weight


def _gathering_property(name: str) -> property:
    def read(module: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            weight = module._zero3_weights[name]
            return gather(weight.anchor, weight.shape, weight.dtype, weight.device)
        return _read_eagerly(module._zero3_weights[name])

    # Traced as part of a caller, but never compiled as a frame of its own.
    skip_code(read.__code__)
    return property(read)


@torch.compiler.disable
def _read_eagerly(weight: Weight) -> torch.Tensor:
    # Dynamo reads attributes for real as it compiles, and in guards, which run with torch functions off.
    if CompileContext.try_get() is not None or torch._C._is_torch_function_all_disabled():
        return weight.param
    return supplier_of(weight).read(weight)


@functools.cache  # guards compare classes by identity
def _gathering_class(original: type, names: tuple[str, ...]) -> type:
    namespace: dict[str, object] = {name: _gathering_property(name) for name in names}
    namespace.update(__module__=original.__module__, __qualname__=original.__qualname__)
    return type(original)(original.__name__, (original,), namespace)


class _FixedParameters(ParameterDict):  # type: ignore[misc]
    """A module's `_parameters` during a pass. The properties would go on serving a replaced parameter."""

    @torch.compiler.disable
    def __setitem__(self, name: str, value: Any) -> None:
        present = self.get(name)
        if is_zero3_parameter(present) and value is not present:
            raise unsupported(
                f"replacing a parameter ({type(owner_of(self)).__name__}.{name}) during forward, "
                "as torch.func.functional_call does"
            )
        super().__setitem__(name, value)


_eager_linear = torch.compiler.disable(zero3_linear)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Graphs get torch's own linear. Eager code, which may be another engine's, keeps DeepSpeed's."""
    if torch.compiler.is_dynamo_compiling():
        return torch._C._nn.linear(input, weight, bias)
    return _eager_linear(input, weight, bias)


skip_code(_linear.__code__)


class GatheringModules:
    def __init__(self, root: torch.nn.Module, weights: list[Weight]) -> None:
        self._weights = {id(weight.param): weight for weight in weights}
        self._modules: list[tuple[str, Any]] = list(root.named_modules())
        self._classes: list[tuple[Any, type]] = []
        self._replaced_linear = False

    def switch_on(self) -> None:
        for path, module in self._modules:
            owned = {}
            for name, param in module._parameters.items():
                if id(param) in self._weights:
                    owned[name] = self._weights[id(param)]
                    owned[name].follow_requires_grad()
                elif is_zero3_parameter(param):
                    raise unsupported(f"replacing the parameter {path}.{name}: remove the handle first")
            if owned:
                original: Any = type(module)
                vars(module)["_zero3_weights"] = owned
                self._classes.append((module, original))
                object.__setattr__(module, "__class__", _gathering_class(original, tuple(owned)))
                if type(module._parameters) is ParameterDict:
                    module._parameters.__class__ = _FixedParameters
        if torch.nn.functional.linear is zero3_linear:
            torch.nn.functional.linear = _linear
            self._replaced_linear = True

    def switch_off(self) -> None:
        for module, original in self._classes:
            object.__setattr__(module, "__class__", original)
            del vars(module)["_zero3_weights"]
            if type(module._parameters) is _FixedParameters:
                module._parameters.__class__ = ParameterDict
        self._classes.clear()
        if self._replaced_linear and torch.nn.functional.linear is _linear:
            torch.nn.functional.linear = zero3_linear
        self._replaced_linear = False

    def disarm(self) -> None:
        for _, module in self._modules:
            stop_gathering_on_lookup(module._parameters)
