"""`SequentialLR` gives wrong rates if the rate is a tensor, or if the warm-up has no steps.

Up to 2.9 it makes the group's rate and its initial rate one tensor. Each phase then starts from the last
one's end, and the caller's own tensor is not updated. Up to 2.12, a milestone of 0 still starts the first
scheduler, so the first rate is the warm-up's and the rest come a step late.

We keep the two tensors apart, so the one that you passed gets the rates that a float would. If several groups
share that tensor, the first keeps it and the others get their own. We skip a phase that has no steps.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_CLASS = "torch.optim.lr_scheduler:SequentialLR"
_RATES = "_compat_rates"


def _remember_rates(
    original: Callable[..., None], self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    vars(self)[_RATES] = [group.get("lr") for group in getattr(optimizer, "param_groups", ())]
    original(self, optimizer, *args, **kwargs)
    vars(self).pop(_RATES, None)  # or it would be in the state dict


def _separate_rates(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """The constructor calls this method between resetting the rates and its first step."""
    taken: set[int] = set()  # groups that began with one tensor may follow different schedules
    for group, rate in zip(self.optimizer.param_groups, vars(self).pop(_RATES, ()), strict=False):
        initial = group["initial_lr"]
        if isinstance(initial, torch.Tensor):
            is_callers_own = isinstance(rate, torch.Tensor) and rate is not initial and id(rate) not in taken
            taken.add(id(rate))
            group["lr"] = rate.fill_(initial.reshape(())) if is_callers_own else initial.clone()
            mattered(
                "sequential_lr", "SequentialLR would have overwritten the initial value of a tensor rate"
            )
    original(self, *args, **kwargs)


def _skip_empty_phases(
    original: Callable[..., None],
    self: Any,
    optimizer: Any,
    schedulers: Sequence[Any],
    milestones: Sequence[int],
    *args: Any,
    **kwargs: Any,
) -> None:
    first = bisect.bisect_right(milestones, 0)
    if not first or len(schedulers) != len(milestones) + 1:  # torch reports the second
        return original(self, optimizer, schedulers, milestones, *args, **kwargs)
    original(self, optimizer, schedulers[first:], milestones[first:], *args, **kwargs)
    self._schedulers, self._milestones = schedulers, milestones  # a state dict holds all of them
    mattered("sequential_lr", "SequentialLR would have run a phase of no steps for one step")


def _rates(rate: Any, warm_up: int) -> list[float]:
    schedules = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([torch.ones(1)], lr=rate)
    phases = [schedules.ConstantLR(optimizer, 0.1), schedules.ExponentialLR(optimizer, 0.5)]
    scheduler, rates = schedules.SequentialLR(optimizer, phases, [warm_up]), []
    for _ in range(3):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        scheduler.step()
    return rates


def _probe() -> list[list[float]]:
    return [_rates(torch.tensor(1.0), warm_up=1), _rates(1.0, warm_up=0)]


PATCH = Patch(
    name="sequential_lr",
    summary="SequentialLR gives wrong rates with a tensor rate, or with a warm-up of no steps",
    range=">=2.6,<2.13",
    upstream="https://github.com/pytorch/pytorch/issues/162359",
    edits=(
        Wrap(f"{_CLASS}.__init__", _remember_rates, range="<2.10"),
        Wrap(f"{_CLASS}.recursive_undo", _separate_rates, same_parameters=True, range="<2.10"),
        Wrap(f"{_CLASS}.__init__", _skip_empty_phases, same_parameters=True),
    ),
    probe=Probe(_probe, [[0.1, 1.0, 0.5], [1.0, 0.5, 0.25]]),
)
