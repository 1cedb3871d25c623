"""Training differs after `get_optimizer_state_dict` or `get_state_dict` has read a fresh optimizer.

To have state to return, `torch.distributed.checkpoint` takes a dummy step with zero gradients and a zero
rate. The step still counts: Adam's bias correction is off by one, weight decay seeps into the moments, and
Rprop's step size collapses. With float16 weights, Adam's step also makes them NaN.

Loading needs that state, so the state dict keeps its keys and shapes, and checkpoints load with the patch on
or off. What we do depends on the optimizer:

- Torch's own get their starting values, with `step` 0, and take no step. For Rprop, ASGD and SGD with
  dampening no values equal a fresh start, so a step hook drops them at each parameter's first update.
- Another library's, or one with step hooks, takes the step. We put back the random generators at once. We put
  back its state, counters and groups just before the first real step, unless other values were loaded.
- If the step changes the weights even at a rate of zero, the first real step raises, unless the weights were
  loaded since. Load them after the optimizer's state.

These cases keep torch's result:

- Your own step hooks see the dummy step. A hook may build something there that the job then loads into, such
  as an average of the weights.
- If the step writes to a buffer outside `state`, or the optimizer runs no step hooks, you get a warning. A
  copy of the buffer would cost memory in every resume, and the step may have done no harm.
- Dummy state in a checkpoint stays if one real step with a zero gradient could have left the same values. For
  SGD with dampening and other libraries' optimizers, that is so if it has nothing but counts, or if only some
  parameters were still without an update.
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
