"""Give a fresh optimizer its state as torch does, but so that its later updates do not change."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from compat._engine.outcomes import mattered, unmended
from compat.patches.optimizers._attributes import Attributes, inner_optimizers
from compat.patches.optimizers._placeholder import Placeholder
from compat.patches.optimizers._same_draws import generators_kept
from compat.patches.optimizers._starting_state import (
    gets_dummy_step,
    innermost,
    is_torchs_own,
    parameters_of,
    starting_entry,
    starts_exactly,
)
from compat.patches.optimizers._summaries import TensorSummary, summarize


def _takes_hooks(optimizer: Any) -> bool:
    """A wrapper often skips the base class's constructor, and its step then runs none."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and hasattr(type(optimizer).step, "hooked")


def _runs_only_torchs_code(optimizer: Any) -> bool:
    """A hook may build what the job then loads into, so it must still get its step."""
    if not is_torchs_own(optimizer):
        return False
    own_step = vars(optimizer).get("step")
    is_replaced = own_step is not None and not hasattr(own_step, "_wrapped_by_lr_sched")
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    return not (is_replaced or hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def _has_all_its_state_elsewhere(optimizer: Any) -> bool:
    """Torch takes one that leaves the work to others for fresh, and would step them in mid-training."""
    if any(kind.__module__.startswith("torch.distributed.") for kind in type(optimizer).__mro__):
        return False  # its step is a collective, which every rank must take or none
    updated = {p for inner in inner_optimizers(optimizer) for p, entry in inner.state.items() if entry}
    return bool(updated) and all(p in updated for p in parameters_of(optimizer) if p.requires_grad)


def _start(optimizer: Any, parameters: set[Any]) -> bool:
    """Give these their starting values. Returns whether that is as good as no state."""
    is_exact = True
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in parameters and (entry := starting_entry(optimizer, group, parameter)):
                optimizer.state[parameter].update(entry)
                is_exact &= starts_exactly(optimizer, group) and len(entry) == len(optimizer.state[parameter])
    return is_exact


def _differ_beyond_rounding(before: list[Any], after: list[Any], dtype: torch.dtype) -> bool:
    for old, new in zip(before, after, strict=False):
        if isinstance(old, TensorSummary) and isinstance(new, TensorSummary) and old != new:
            norms = float.fromhex(old.norm), float.fromhex(new.norm)
            if not math.isclose(*norms, rel_tol=max(1e-4, torch.finfo(dtype).eps)):
                return True
    return False


class _ChangedWeights:
    """A step hook that refuses weights which the dummy step changed, unless they were loaded since.

    A copy from which to restore them would cost memory in every resume.
    """

    def __init__(self, name: str, summaries: dict[Any, list[Any]]) -> None:
        self.name, self.summaries = name, summaries

    def __call__(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.summaries:
            torch.compiler.disable(self._check)()

    def forget_what_was_loaded(self) -> None:
        self.summaries = {p: summary for p, summary in self.summaries.items() if summarize(p) == summary}

    def _check(self) -> None:
        self.forget_what_was_loaded()
        if self.summaries:
            raise RuntimeError(
                f"torch.distributed.checkpoint took a dummy step to give a fresh {self.name} its state, and "
                "that step changed the weights. Load the model's weights after the optimizer's state, or "
                "do not read that state before the first backward"
            )


def _clear_earlier_hooks(optimizer: Any) -> dict[Any, list[Any]]:
    """One that keeps no state gets a dummy step at each read. Returns the weights that those changed."""
    changed = {}
    hooks = optimizer._optimizer_step_pre_hooks
    for key, hook in list(hooks.items()):
        if isinstance(hook, _ChangedWeights):
            hook.forget_what_was_loaded()
            changed.update(hooks.pop(key).summaries)
        elif isinstance(placeholder := getattr(hook, "__self__", None), Placeholder):
            placeholder.take_back(optimizer)
            placeholder.remove()
            placeholder.handles[-1].remove()
    return changed


def _step_and_take_back(optimizer: Any, dummy_step: Callable[[Any], None]) -> None:
    inner = innermost(optimizer)
    hooked = optimizer if _takes_hooks(optimizer) else inner
    if not _takes_hooks(hooked):
        dummy_step(optimizer)
        return _report_kept_step(optimizer)
    changed_earlier = _clear_earlier_hooks(hooked)
    weights = {p: summarize(p) for p in parameters_of(optimizer) if p.requires_grad}
    attributes, outer_attributes = Attributes(hooked), Attributes(optimizer)
    with generators_kept(list(weights)):
        dummy_step(optimizer)
    attributes.note_changes(hooked)
    outer_attributes.note_changes(optimizer)

    now = {parameter: summarize(parameter) for parameter in weights}
    changed = [
        p for p in weights if p in changed_earlier or _differ_beyond_rounding(weights[p], now[p], p.dtype)
    ]
    if changed:
        hooked.register_step_pre_hook(_ChangedWeights(type(optimizer).__name__, {p: now[p] for p in changed}))
    is_exact = is_torchs_own(inner) and _start(inner, set(inner.state))
    # Our hook would run in the middle of such a wrapper's step, which has by then used what it counts.
    is_out_of_reach = hooked is not optimizer and set(outer_attributes.changed) - set(attributes.changed)
    if not attributes.can_restore or (is_out_of_reach and not is_exact):
        _report_kept_step(optimizer)
    elif attributes.changed or (optimizer.state and not is_exact):
        Placeholder(hooked, attributes)


def _report_kept_step(optimizer: Any) -> None:
    unmended(
        "optim_state_dict_step",
        f"torch took a dummy step to give a fresh {type(optimizer).__name__} its state, which cannot be "
        "taken back. Unless a checkpoint is loaded, its updates may change",
    )


def init_without_a_trace(optimizer: Any, dummy_step: Callable[[Any], None]) -> None:
    if not gets_dummy_step(optimizer):
        dummy_step(optimizer)  # it returns at once
    elif _has_all_its_state_elsewhere(optimizer):
        mattered("optim_state_dict_step", "torch would have taken a dummy step in mid-training")
    elif not _runs_only_torchs_code(optimizer):
        _step_and_take_back(optimizer, dummy_step)
    elif not _start(optimizer, {p for p in parameters_of(optimizer) if p.requires_grad}):
        attributes = Attributes(optimizer)
        attributes.note_changes(optimizer)
        Placeholder(optimizer, attributes)
