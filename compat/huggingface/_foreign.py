"""Find what other people's code has put in a module, or around torch's functions."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as all_modules
from torch.utils._device import DeviceContext

from compat.huggingface import _transformers

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
_all_tables = operator.itemgetter(*FORWARD_HOOKS, *BACKWARD_HOOKS)
# Their hooks gather and lay out weights, and are written to run again under a checkpoint.
_SHARDING = ("torch.distributed.", "deepspeed.")


def owner_of(hook: Any) -> str:
    """The module that defines it."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def is_for_sharding(hook: Any) -> bool:
    return owner_of(hook).startswith(_SHARDING)


def hooks_on(module: nn.Module, tables: tuple[str, ...] = FORWARD_HOOKS + BACKWARD_HOOKS) -> Iterator[Any]:
    for table in tables:
        yield from (hook for hook in vars(module)[table].values() if not _transformers.records_outputs(hook))


def _is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward and "forward" not in vars(module)


def hooks_inside(module: nn.Module) -> Iterator[Any]:
    """Those that run during its forward. Its own run around that, and those of a container never do."""
    hooked = (each for each in module.modules() if any(_all_tables(vars(each))))
    parts = (each for each in hooked if each is not module and not _is_container(each))
    return (hook for each in parts for hook in hooks_on(each))


def has_global_hooks() -> bool:
    return any(getattr(all_modules, f"_global{table}") for table in FORWARD_HOOKS + BACKWARD_HOOKS)


def has_function_mode() -> bool:
    """It may replace any of torch's functions. That of `set_default_device` replaces none."""
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def is_attention_replaced() -> bool:
    return (
        F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention or has_function_mode()
    )


def is_cross_entropy_replaced() -> bool:
    return getattr(F.cross_entropy, "__globals__", None) is not vars(F) or has_function_mode()


def has_saved_tensor_hooks() -> bool:
    """As under a checkpoint of the user's own. Torch refuses to disable them while some are in force."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
