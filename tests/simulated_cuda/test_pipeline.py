"""Pipeline steps under `pipeline_accumulate`."""

import torch
import torch.nn.functional as F
from support.ranks import rank_device, run_ranks
from torch.distributed import pipelining

import compat
from simulated_cuda.device import counting


def capture_the_second_step():
    compat.apply("pipeline_accumulate", strict=True)
    device = rank_device()
    layer, x = torch.nn.Linear(8, 8, device=device), torch.ones(2, 8, device=device)
    stage = pipelining.PipelineStage(layer, 0, 1, device, input_args=(x[:1],), output_args=(x[:1],))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        schedule.step(x, target=x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        schedule.step(x, target=x)
    with counting() as counts:
        graph.replay()
    return counts.graph_launches


def test_a_step_that_adds_to_gradients_can_be_captured():
    assert run_ranks(capture_the_second_step, world=1) == [1]
