"""Take back the dummy step that torch uses to give a fresh optimizer its state."""

import inspect
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compat._engine.outcomes import mattered

log = logging.getLogger("compat")

# What torch's own optimizers start from, by the name of the state.
_CONSTANT_STARTS = {
    **dict.fromkeys(("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"), 0),
    **dict.fromkeys(
        ("square_avg", "acc_delta", "grad_avg", "row_var", "col_var", "variance", "ax", "prev"), 0
    ),
    **dict.fromkeys(("mu", "mu_product"), 1),
}
_STARTS_AT_LEARNING_RATE = ("eta", "step_size")
_PLAIN = int | float | str | torch.dtype | None


def innermost(optimizer: Any) -> Any:
    """Accelerate and others wrap the optimizer that holds the state."""
    while getattr(getattr(optimizer, "optimizer", None), "state", None) is optimizer.state:
        optimizer = optimizer.optimizer
    return optimizer


def is_torchs_own(optimizer: torch.optim.Optimizer) -> bool:
    return bool(inspect.unwrap(type(optimizer).step).__module__.startswith("torch.optim."))


def take_back_step(optimizer: torch.optim.Optimizer, groups_before: list[dict[str, Any]]) -> None:
    """The state tensors stay in the optimizer, because a checkpoint may be loaded into them in place."""
    if is_torchs_own(optimizer) and rewind(optimizer):
        return
    placeholder = _Placeholder(optimizer, groups_before)
    if all(isinstance(value, torch.Tensor | _PLAIN) for value in placeholder.fingerprint) and hasattr(
        optimizer, "_optimizer_step_pre_hooks"
    ):
        optimizer.register_step_pre_hook(placeholder)
    else:
        log.warning(
            "compat: torch took a dummy step to create the state of a fresh %s, and optim_state_dict_step "
            "cannot take it back for this optimizer. Unless a checkpoint is loaded, its updates may change",
            type(optimizer).__name__,
        )


@torch.no_grad()
def rewind(optimizer: torch.optim.Optimizer) -> bool:
    """Write the starting values. Returns whether the state is now as good as none."""
    exact = True
    for group in optimizer.param_groups:
        # SGD does not dampen the first gradient, and knows it by the missing buffer.
        exact &= not group.get("dampening")
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor) and name in _CONSTANT_STARTS:
                    value.fill_(_CONSTANT_STARTS[name])
                elif value is not None:
                    exact = False  # a scheduler may yet change the rate
                    if name in _STARTS_AT_LEARNING_RATE:
                        value.fill_(float(group["lr"]) * (1 + 1j if value.is_complex() else 1))
    return exact


def _summaries(tree: Any) -> Iterator[Any]:
    """Numbers that change when the values do, without a copy of the state and without a collective."""
    for leaf in tree_leaves(tree):
        if hasattr(leaf, "__tensor_flatten__"):
            parts = [getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]]
            yield from _summaries([part for part in parts if isinstance(part, torch.Tensor)])
        elif isinstance(leaf, torch.Tensor):
            yield torch.stack([part.sum() for part in _with_magnitudes(leaf.detach())])
        else:
            yield leaf


def _with_magnitudes(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor.float()
    return values, values.abs()


def _same(before: Any, now: Any) -> bool:
    if isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor):
        return not before.is_meta and before.tolist() == now.tolist()
    return type(before) is type(now) and before == now


def _all_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(map(_same, before, now))


def _summarize_state(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> list[Any]:
    state = optimizer.state.get(parameter, {})
    return list(_summaries([state[name] for name in sorted(state, key=str)]))


class _Placeholder:
    """A step hook that drops the dummy step's state before the first real step, unless it was overwritten.

    A parameter keeps its state until its first gradient: a checkpoint that lacks it would not load.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, groups_before: list[dict[str, Any]]) -> None:
        self.groups_before = groups_before
        # Some optimizers count their steps in the group.
        self.changed_keys = [
            [key for key, value in group.items() if key != "lr" and value is not before.get(key)]
            for group, before in zip(optimizer.param_groups, groups_before, strict=True)
        ]
        self.fingerprint = self._fingerprint(optimizer)
        self.is_spent = False
        self.idle: dict[torch.Tensor, list[Any]] = {}

    def _fingerprint(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        values: list[Any] = []
        for group, keys in zip(optimizer.param_groups, self.changed_keys, strict=False):
            values += _summaries([group.get(key) for key in keys])
            for parameter in group["params"]:
                values += _summarize_state(optimizer, parameter)
        return values

    def __call__(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not self.is_spent:
            torch.compiler.disable(self._drop_if_untouched)(optimizer)
        elif self.idle:
            torch.compiler.disable(self._drop_at_first_gradient)(optimizer)

    def _drop_at_first_gradient(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in [parameter for parameter in self.idle if parameter.grad is not None]:
            if _all_same(self.idle.pop(parameter), _summarize_state(optimizer, parameter)):
                del optimizer.state[parameter]

    def _drop_if_untouched(self, optimizer: torch.optim.Optimizer) -> None:
        self.is_spent = True
        if not _all_same(self.fingerprint, self._fingerprint(optimizer)):
            return
        mattered("optim_state_dict_step", "torch's dummy step would have counted as the optimizer's first")
        parameters = [
            p for group in optimizer.param_groups for p in group["params"] if optimizer.state.get(p)
        ]
        # With no gradient at all they come from a closure, and we cannot tell which will get one.
        if any(p.grad is not None for p in parameters):
            self.idle = {p: _summarize_state(optimizer, p) for p in parameters if p.grad is None}
        for owner in [owner for owner in optimizer.state if owner not in self.idle]:
            del optimizer.state[owner]
        for group, before, keys in zip(
            optimizer.param_groups, self.groups_before, self.changed_keys, strict=False
        ):
            for key in keys:
                group.pop(key, None)
            group.update({key: before[key] for key in keys if key in before})
