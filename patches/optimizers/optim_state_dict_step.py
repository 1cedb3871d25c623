"""Reading a fresh optimizer's state dict through `torch.distributed.checkpoint` changes its later updates.

To have state to return, torch takes a step with zero gradients and a zero rate. The step still counts: Adam's
bias correction is off by one, weight decay seeps into the moments, and Rprop's step size collapses.

Loading needs that state, so torch's own optimizers get their starting values, with no step. Any other takes
the step, and we take it back just before the first real one, unless a checkpoint was loaded in between.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _init_without_a_trace(original: Callable[..., None], optim: Any) -> None:
    from compat.patches.optimizers._dummy_step import init_without_a_trace

    init_without_a_trace(optim, original)


def _probe() -> float:
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    get_optimizer_state_dict(model, optimizer)
    model.weight.grad = torch.ones(1, 1)
    optimizer.step()
    return model.weight.item()  # Adam's first update has the size of the rate


PATCH = Patch(
    name="optim_state_dict_step",
    summary="get_optimizer_state_dict on a fresh optimizer changes its later updates",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/164929",
    edits=(
        Wrap(
            "torch.distributed.checkpoint.state_dict:_init_optim_state", _init_without_a_trace, in_place=True
        ),
    ),
    probe=Probe(_probe, -1.0),
)
