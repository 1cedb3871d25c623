"""`AttributeError: 'FSDPParam' object has no attribute '_unsharded_param'` during gradient accumulation.

With a `reduce_dtype` and gradient sync off, FSDP2 upcasts the gradient of every parameter after backward. A
sharded child that has never run, such as a vision tower fed only text, has no gathered parameter to read it
from. It has no gradient either, so we skip it.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches._fsdp_probe import first_gradient, ones_linear, shard


def _skip_if_never_gathered(original: Callable[..., None], self: Any) -> None:
    if hasattr(self, "_unsharded_param"):
        original(self)


class _OneIdleChild(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.used, self.idle = ones_linear(), ones_linear()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.used(x)


def _probe() -> float | None:
    model: Any = _OneIdleChild()
    shard(model.idle, mixed_precision=True)
    shard(model, mixed_precision=True)
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last)
        model(torch.ones(1, 2)).sum().backward()
    return first_gradient(model.used.weight)


PATCH = Patch(
    name="fsdp_unused_accumulate",
    summary="FSDP2 gradient accumulation raises AttributeError if a sharded child did not run",
    range=">=2.7,<2.15",
    upstream="https://github.com/pytorch/pytorch/pull/194058",
    edits=(
        Wrap(
            "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.to_accumulated_grad_if_needed",
            _skip_if_never_gathered,
        ),
    ),
    probe=Probe(_probe, 2.0, ranks=1),
)
