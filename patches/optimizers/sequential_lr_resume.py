"""`SequentialLR(last_epoch=N)` does not go on with the rates of an unbroken run.

It moves its own count to N, but leaves the rate and every phase at their start. We build it from the start
and step it up to N. If the phases were given a `last_epoch` of their own we cannot tell what was meant, and
warn.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered, unmended


def _has_not_stepped(scheduler: Any) -> bool:
    if hasattr(scheduler, "_schedulers"):
        return all(map(_has_not_stepped, scheduler._schedulers))
    return getattr(scheduler, "last_epoch", 0) <= 0


def _replay(
    original: Callable[..., None], self: Any, optimizer: Any, schedulers: Any, *args: Any, **kwargs: Any
) -> None:
    phases_are_fresh = all(map(_has_not_stepped, schedulers))
    original(self, optimizer, schedulers, *args, **kwargs)
    steps = self.last_epoch
    if steps > 0 and not phases_are_fresh:
        unmended(
            "sequential_lr_resume",
            "SequentialLR got last_epoch and phases that have already stepped, so its rates may not go on "
            "from there. Give last_epoch to SequentialLR alone, or use load_state_dict",
        )
    elif steps > 0:
        self.last_epoch = 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped in between
            for _ in range(steps):
                torch.optim.lr_scheduler.SequentialLR.step(self)  # a subclass is not yet set up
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
    edits=(Wrap("torch.optim.lr_scheduler:SequentialLR.__init__", _replay),),
    probe=Probe(_probe, 0.25),
)
