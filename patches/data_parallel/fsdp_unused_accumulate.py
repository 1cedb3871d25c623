"""`AttributeError: 'FSDPParam' object has no attribute '_unsharded_param'` during gradient accumulation.

With a `reduce_dtype` and gradient sync off, FSDP2 upcasts the gradient of every parameter after the backward.
A sharded child that has never run, such as a vision tower fed only text, has no gathered parameter to read it
from. From 2.7 that raises. Torch 2.6 instead passes over every child that sat out the last microbatch, so its
gradients from earlier ones silently miss the optimizer step.

We skip a child that has never run, since it has no gradient, and reduce the others' gradients with the rest.
All ranks must run the same children; see `fsdp_experts_by_rank`.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._fsdp import awaits_reduction, has_gradient
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_PARAM = "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam"
_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_MISSED_THE_STEP = "a child that missed the last microbatch would have missed the step"


def _skip_if_never_gathered(original: Callable[..., None], self: Any) -> None:
    if hasattr(self, "_unsharded_param"):
        original(self)
    elif self.reduce_dtype is not None:
        mattered("fsdp_unused_accumulate", "FSDP2 would have raised for a sharded child that has never run")


def _reduce_earlier_gradients(original: Callable[..., None], self: Any) -> None:
    for state in self._state_ctx.all_states:
        group = state._fsdp_param_group
        is_idle = group and group.reduce_grads and group._training_state.name == "IDLE"
        if is_idle and awaits_reduction(group):
            if any(map(has_gradient, group.fsdp_params)):
                mattered("fsdp_unused_accumulate", _MISSED_THE_STEP)
            group.post_backward()
    original(self)


class _RunsOneChild(torch.nn.Module):
    def __init__(self, children: list[torch.nn.Module]) -> None:
        super().__init__()
        self.choices = torch.nn.ModuleList(children)

    def forward(self, x: torch.Tensor, index: int) -> torch.Tensor:
        return self.choices[index](x)


def _probe() -> list[float | None]:
    children = [shard(ones_linear(), mixed_precision=True) for _ in range(2)]
    model = shard(_RunsOneChild(children), mixed_precision=True)
    for index in range(2):
        model.set_requires_gradient_sync(index == 1)
        model(torch.ones(1, 2), index).sum().backward()
    return [first_gradient(child.weight) for child in children]


PATCH = Patch(
    name="fsdp_unused_accumulate",
    summary="FSDP2 gradient accumulation raises, or drops gradients, if a sharded child did not run",
    range=">=2.6,<2.15",
    upstream="https://github.com/pytorch/pytorch/pull/194058",
    edits=(
        Wrap(f"{_PARAM}.to_accumulated_grad_if_needed", _skip_if_never_gathered, range=">=2.7"),
        Wrap(f"{_STATE}._root_post_backward_final_callback", _reduce_earlier_gradients, range="<2.7"),
    ),
    probe=Probe(_probe, [1.0, 1.0], ranks=1),
)
