"""Errors for optimizer state that a checkpoint lacks, or that it has and we cannot load."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from compat.patches.optimizers._late_step import needs_no_state
from compat.patches.optimizers._starting_state import innermost

START_AFRESH = (
    "If that parameter has never been updated, or should start afresh, pass StateDictOptions(strict=False) "
    "both where you get the optimizer's state dict and where you set it."
)


def is_about_optimizer_state(message: str, keys: Iterable[str]) -> bool:
    match = re.match(r"Missing key in checkpoint state_dict: ((?:.*?\.)??)state\.", message)
    return match is not None and any(key.startswith(f"{match[1]}param_groups.") for key in keys)


def refuse_gaps(optimizer: Any, without_state: Mapping[str, Any]) -> None:
    """Torch checks nothing where a new optimizer has gradients, because it then loads nothing."""
    for name, parameter in without_state.items():
        if parameter.requires_grad and not needs_no_state(optimizer, parameter):
            raise RuntimeError(f"Missing optimizer state for {name} in the checkpoint. {START_AFRESH}")


def _describe(name: str) -> str:
    return (
        f"the checkpoint has optimizer state for {name}, which was not loaded because the optimizer had no "
        "entry to show how it is sharded. Load into a new optimizer while that parameter is trainable and "
        "no gradient exists, or pass StateDictOptions(strict=False) to let it start afresh"
    )


class _RefuseUpdate:
    """A step hook. A job that never updates the parameter again has lost nothing."""

    def __init__(self) -> None:
        self.parameters: dict[str, Any] = {}

    def __call__(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        for name, parameter in self.parameters.items():
            gets_update = parameter.grad is not None or (has_closure and parameter.requires_grad)
            if gets_update and not optimizer.state.get(parameter):
                raise RuntimeError(_describe(name))


def _hooks(optimizer: Any) -> list[_RefuseUpdate]:
    hooks = getattr(innermost(optimizer), "_optimizer_step_pre_hooks", {})
    return [hook for hook in hooks.values() if isinstance(hook, _RefuseUpdate)]


def refuse_update(optimizer: Any, name: str, parameter: Any) -> None:
    if optimizer is None or not hasattr(innermost(optimizer), "_optimizer_step_pre_hooks"):
        if parameter.requires_grad:
            raise RuntimeError(_describe(name))
        return
    if not _hooks(optimizer):
        innermost(optimizer).register_step_pre_hook(_RefuseUpdate())
    _hooks(optimizer)[0].parameters[name] = parameter


def allow_updates(optimizer: Any) -> None:
    for hook in _hooks(optimizer):
        hook.parameters.clear()
