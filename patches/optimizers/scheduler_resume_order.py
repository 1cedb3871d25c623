"""A resume goes on with a wrong rate if the scheduler is built after the optimizer's state was loaded.

The scheduler's constructor overwrites the loaded rate with its first one, and loading the scheduler does not
put it back. Most schedules compute each rate from the last, so they stay wrong for good.

We put back what the constructor overwrote, the momentum of a cyclic schedule too. That happens only if the
loaded scheduler had reached that very rate, and if nobody has set the rate since the constructor.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_SCHEDULERS = "torch.optim.lr_scheduler"
# These write to the optimizer by themselves, and the other schedulers through the first.
_WRITERS = ("LRScheduler", "CyclicLR", "OneCycleLR", "SequentialLR")
_LOADERS = (
    "LRScheduler",
    "ChainedScheduler",
    "LambdaLR",
    "MultiplicativeLR",
    "ReduceLROnPlateau",
    "SequentialLR",
)


def _construct(original: Callable[..., None], self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    # An optimizer that has never had a scheduler has no rate to lose.
    if not any("initial_lr" in group for group in getattr(optimizer, "param_groups", ())):
        return original(self, optimizer, *args, **kwargs)
    from compat.patches.optimizers._overwritten_rates import overwriting

    with overwriting(optimizer):
        original(self, optimizer, *args, **kwargs)


def _load(original: Callable[..., None], self: Any, state_dict: Any) -> None:
    from compat.patches.optimizers._overwritten_rates import put_back

    original(self, state_dict)
    put_back(self)


def _probe() -> float:
    old, new = (torch.optim.SGD([torch.ones(1)], lr=1.0) for _ in range(2))
    saved = torch.optim.lr_scheduler.LinearLR(old, 0.2, total_iters=4)
    old.step()
    saved.step()
    new.load_state_dict(old.state_dict())
    torch.optim.lr_scheduler.LinearLR(new, 0.2, total_iters=4).load_state_dict(saved.state_dict())
    return float(new.param_groups[0]["lr"])


PATCH = Patch(
    name="scheduler_resume_order",
    summary="Loading a scheduler that was built after loading its optimizer does not restore the rate",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/119168",
    edits=(
        *(Wrap(f"{_SCHEDULERS}:{name}.__init__", _construct, same_parameters=True) for name in _WRITERS),
        *(Wrap(f"{_SCHEDULERS}:{name}.load_state_dict", _load, same_parameters=True) for name in _LOADERS),
        Wrap("torch.optim.swa_utils:SWALR.load_state_dict", _load, same_parameters=True, range=">=2.10"),
    ),
    probe=Probe(_probe, 0.4),
)
