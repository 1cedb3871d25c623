"""A pipeline schedule now divides gradients by the number of microbatches, as `scale_grads` is True.

Torch 2.6 had no such argument, and left the sum. A job that sums its loss, or that divides it by itself, now
gets gradients that are too small.
"""

from typing import Any

import torch

from compat._engine.declaration import Call, Change, OldDefault, Patch, Probe

# By the first release in which each has a constructor with the argument.
_SCHEDULES = {
    "PipelineScheduleSingle": "2.7",
    "PipelineScheduleMulti": "2.7",
    "ScheduleLoopedBFS": "2.7",
    "ScheduleInterleaved1F1B": "2.7",
    "ScheduleInterleavedZeroBubble": "2.7",
    "ScheduleZBVZeroBubble": "2.7",
    "Schedule1F1B": "2.11",
}
_CALLS = ("torch.distributed.pipelining*.Schedule*", "torch.distributed.pipelining*.get_schedule_class")


def _probe() -> float:
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer: Any = torch.nn.Linear(1, 1, bias=False)
    stage = PipelineStage(layer, 0, 1, torch.device("cpu"))
    ScheduleGPipe(stage, 2, lambda result, _: result.sum()).step(torch.ones(2, 1), target=torch.ones(2, 1))
    return float(layer.weight.grad)


PATCH = Patch(
    name="pipeline_gradient_sum",
    summary="A pipeline schedule divides gradients by the number of microbatches",
    range=">=2.7",
    upstream="https://github.com/pytorch/pytorch/pull/144352",
    change=Change("2.7", (Call(_CALLS, unless="scale_grads", as_value=True),)),
    edits=tuple(
        OldDefault(
            f"torch.distributed.pipelining.schedules:{name}.__init__",
            "scale_grads",
            False,
            range=f">={first}",
        )
        for name, first in _SCHEDULES.items()
    ),
    probe=Probe(_probe, 2.0, ranks=1),
)
