"""Shallow copies of modules. The module itself stays as it is, as other calls may be using it."""

import copy
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def twin_of(module: nn.Module, methods: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    """It has its class's `forward`, unless it is given another."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).pop("forward", None)
    vars(twin).update(attributes, **{name: types.MethodType(each, twin) for name, each in methods.items()})
    return twin


def frozen(module: nn.Module, weights: Mapping[int, Tensor] = types.MappingProxyType({})) -> Any:
    """With its parts and settings as they are now. `weights` replace parameters, which they name by id."""
    attributes: dict[str, Any] = {
        name: copy.copy(value) for name, value in vars(module).items() if type(value) in (dict, list)
    }
    attributes["_parameters"] = {
        name: weights.get(id(each), each) for name, each in module._parameters.items()
    }
    attributes["_modules"] = {
        name: None if each is None else frozen(each, weights) for name, each in module._modules.items()
    }
    return twin_of(module, {}, attributes)
