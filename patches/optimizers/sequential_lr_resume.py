"""`SequentialLR(..., last_epoch=N)` starts its schedule again instead of going on.

It moves its own count to N, but leaves the rate and every phase at their start.

We build it from the start and step it up to N, which takes as long as N calls of `step()`. Torch's own phases
may have the same `last_epoch` too, and go back to their start first.

- The rates stay as on stock torch if the first phase is still running and has another `last_epoch`, which may
  be meant.
- They also stay, with a warning, if a phase that has already stepped is another library's or a nested
  `SequentialLR`. We cannot rewind those, and a later `load_state_dict` may yet make them right.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered, unmended


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _parts(inner))]


def _can_start_again(scheduler: Any) -> bool:
    """Another library's scheduler may count in attributes that we do not know."""
    is_torchs_own = type(scheduler).__module__ == torch.optim.lr_scheduler.__name__
    return is_torchs_own and not hasattr(scheduler, "_milestones")


def _start_again(scheduler: Any) -> None:
    scheduler.last_epoch = 0
    if isinstance(scheduler, torch.optim.lr_scheduler.CosineAnnealingWarmRestarts):
        scheduler.T_cur, scheduler.T_i = 0, scheduler.T_0


def _step_up_to(sequence: Any, steps: int) -> None:
    sequence.last_epoch = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped in between
        for _ in range(steps):
            torch.optim.lr_scheduler.SequentialLR.step(sequence)  # a subclass is not yet set up


def _replay(
    original: Callable[..., None], self: Any, optimizer: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> None:
    parts = [part for phase in schedulers for part in _parts(phase)]
    counts = {id(part): getattr(part, "last_epoch", 0) for part in parts}
    original(self, optimizer, schedulers, *args, **kwargs)
    steps = self.last_epoch
    if steps <= 0:
        return
    stepped = [part for part in parts if counts[id(part)] > 0]
    is_in_first_phase = not self._milestones or steps < self._milestones[0]
    if is_in_first_phase and counts[id(schedulers[0])] > 0 and counts[id(schedulers[0])] != steps:
        return  # the job has put the running phase at a place of its own
    if not all(map(_can_start_again, stepped)):
        return unmended(
            "sequential_lr_resume",
            "SequentialLR got last_epoch and a phase of unknown kind that has already stepped, so its rates "
            "may not go on from there. Give last_epoch to SequentialLR alone, or use load_state_dict",
        )
    stock_rates = [group["lr"] for group in optimizer.param_groups]
    if stepped:
        for part in parts:
            if counts[id(part)] > 0:
                _start_again(part)
            elif hasattr(part, "last_epoch"):
                part.last_epoch = counts[id(part)]
        original(self, optimizer, schedulers, *args, **kwargs)
    _step_up_to(self, steps)
    pairs = list(zip(optimizer.param_groups, stock_rates, strict=True))
    if stepped and all(type(rate) is float and math.isclose(group["lr"], rate) for group, rate in pairs):
        # Torch had the rates from a closed form, which rounds differently.
        for group, rate in pairs:
            group["lr"] = rate
        self._last_lr = stock_rates
    else:
        mattered("sequential_lr_resume", f"SequentialLR would have restarted its phases at step {steps}")


def _probe() -> float:
    schedules = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    phases = [schedules.ConstantLR(optimizer, 0.1), schedules.ExponentialLR(optimizer, 0.5)]
    schedules.SequentialLR(optimizer, phases, [2], last_epoch=3)
    return float(optimizer.param_groups[0]["lr"])


PATCH = Patch(
    name="sequential_lr_resume",
    summary="SequentialLR(last_epoch=N) starts its phases again instead of going on",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/162591",
    edits=(Wrap("torch.optim.lr_scheduler:SequentialLR.__init__", _replay, same_parameters=True),),
    probe=Probe(_probe, 0.25),
)
