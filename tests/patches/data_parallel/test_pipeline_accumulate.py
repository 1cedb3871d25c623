"""Pipeline steps without `zero_grad`, against the gradients of one process."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches("<2.7"), reason="schedules do not scale gradients")
MICROBATCHES = 6
BEFORE_2_12 = compat.torch_matches("<2.12")


class Job:
    def __init__(self, kind, stages_per_rank=1, indices=None, **options):
        torch.manual_seed(0)
        count, device = 2 * stages_per_rank, rank_device()
        self.whole = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))).to(device)
        indices = indices or range(dist.get_rank(), count, 2)
        self.layers = {index: copy.deepcopy(self.whole[index]) for index in indices}
        self.last = count - 1
        stages = []
        for index, layer in self.layers.items():
            example = torch.ones(1, 2, device=device, requires_grad=index > 0)
            shapes = {"input_args": (example,), "output_args": (layer(example),)}
            stages.append(pipelining.PipelineStage(layer, index, count, device, **shapes))
            if compat.torch_matches("==2.9.*"):  # its handshake sends 8 bytes into 4, and gloo aborts
                stages[-1]._get_init_p2p_neighbors_ops = list
        self.schedule = kind(stages if count > 2 else stages[0], MICROBATCHES, loss_fn=F.mse_loss, **options)
        self.scale = 1 if options.get("scale_grads", True) else MICROBATCHES

    def run(self, method="step"):
        x, target = torch.randn(2, MICROBATCHES, 2).to(rank_device())
        call = getattr(self.schedule, method)
        call(*[x] * (0 in self.layers), target=target if self.last in self.layers else None)
        if method == "step":
            (self.scale * F.mse_loss(self.whole(x), target)).backward()
        for index, layer in self.layers.items():
            torch.testing.assert_close(layer.weight.grad, self.whole[index].weight.grad)


def steps_add_up():
    jobs = [Job(pipelining.ScheduleGPipe), Job(pipelining.ScheduleGPipe, scale_grads=False)]
    if compat.torch_matches(">=2.8"):  # in stock 2.7 these hang on gloo
        jobs += [Job(pipelining.Schedule1F1B), Job(pipelining.ScheduleInterleaved1F1B, stages_per_rank=2)]
    for job in jobs:
        for _ in range(3):
            job.run()
    assert outcome("pipeline_accumulate")


def zeroed_gradients_are_no_outcome():
    job = Job(pipelining.ScheduleGPipe)
    for _ in range(2):
        job.run()
        for module in (job.whole, *job.layers.values()):
            module.zero_grad(set_to_none=False)
    assert not outcome("pipeline_accumulate")


def an_evaluation_leaves_gradients_alone():
    job = Job(pipelining.ScheduleGPipe)
    for method in ("step", "eval", "step"):
        job.run(method)


def a_split_backward_is_divided():
    """To 2.9 the runtime divides only after a whole backward. The stage's last one decides."""
    device = rank_device()
    group, _ = dist.new_subgroups(1)
    for actions in (
        "0F0,0F1,0I0,0W0,0B1",
        "0F0,0F1,0I0,0W0,0I1,0W1",
        "0F0,0F1,0B0,0I1,0W1",
        "0F0,0F1,0I0,0B1,0W0",
    ):
        layer, x = nn.Linear(2, 2).to(device), torch.ones(2, 2, device=device)
        shapes = {"input_args": (x[:1],), "output_args": (layer(x[:1]),)}
        stage = pipelining.PipelineStage(layer, 0, 1, device, group=group, **shapes)
        schedule = _PipelineScheduleRuntime([stage], 2, loss_fn=F.mse_loss)
        with tempfile.NamedTemporaryFile("w") as file:
            print(actions, file=file, flush=True)
            schedule._load_csv(file.name)
        (wanted,) = torch.autograd.grad(F.mse_loss(layer(x), x), layer.weight)
        for steps in (1, 2):
            schedule.step(x, target=x)
            torch.testing.assert_close(layer.weight.grad, steps * wanted)


def a_refused_step_leaves_gradients_alone():
    job = Job(pipelining.ScheduleGPipe)
    job.run()
    with torch.no_grad(), pytest.raises(RuntimeError, match="requires gradients"):
        job.run()
    job.run("eval")
    job.run()


def run_sharded(calls, *, scale_grads=True):
    device = rank_device()
    mesh = init_device_mesh(device.type, (1, 2), mesh_dim_names=("stages", "data"))
    whole, example = nn.Linear(2, 2).to(device), torch.ones(1, 2, device=device)
    layer = fully_shard(copy.deepcopy(whole), mesh=mesh["data"], reshard_after_forward=False)
    # Later releases infer the shapes by a trial step, and do so anew after each evaluation.
    shapes = {"input_args": (example,), "output_args": (whole(example),)} if BEFORE_2_12 else {}
    stage = pipelining.PipelineStage(layer, 0, 1, device, group=mesh.get_group("stages"), **shapes)
    schedule = pipelining.ScheduleGPipe(stage, MICROBATCHES, loss_fn=F.mse_loss, scale_grads=scale_grads)
    x, target = torch.randn(2, MICROBATCHES, 2).to(device)
    for call in calls:
        if call == "eval":
            with torch.no_grad():
                schedule.eval(x, target=target)
        elif call == "zero_grad":
            layer.zero_grad()
            whole.zero_grad()
        else:
            schedule.step(x, target=target, **({"finalize_gradients": False} if call == "defer" else {}))
            ((1 if scale_grads else MICROBATCHES) * F.mse_loss(whole(x), target)).backward()
    torch.testing.assert_close(layer.weight.grad.full_tensor(), whole.weight.grad)


def an_evaluation_leaves_sharded_gradients_alone():
    for scale_grads in (True, False):
        run_sharded(["step", "eval", "step"], scale_grads=scale_grads)


def zero_grad_after_an_evaluation_reaches_the_shards():
    for scale_grads in (True, False):
        run_sharded(["step", "eval", "zero_grad", "step"], scale_grads=scale_grads)


def an_evaluation_leaves_deferred_gradients_alone():
    run_sharded(["defer", "eval", "step"])
    run_sharded(["step", "defer", "eval", "step"])


def dual_pipe_v_divides_every_stage():
    job = Job(pipelining.ScheduleDualPipeV, stages_per_rank=2, indices=(dist.get_rank(), 3 - dist.get_rank()))
    for _ in range(2):
        job.run()


SCENARIOS = [steps_add_up, zeroed_gradients_are_no_outcome, a_split_backward_is_divided]
if compat.torch_matches(">=2.9"):
    SCENARIOS += [an_evaluation_leaves_gradients_alone, an_evaluation_leaves_sharded_gradients_alone]
    SCENARIOS += [a_refused_step_leaves_gradients_alone]
if not BEFORE_2_12:
    SCENARIOS += [zero_grad_after_an_evaluation_reaches_the_shards]
if compat.torch_matches(">=2.15"):
    SCENARIOS += [an_evaluation_leaves_deferred_gradients_alone]
if compat.torch_matches("==2.9.*"):  # it is new there, and later releases divide by themselves
    SCENARIOS += [dual_pipe_v_divides_every_stage]
failures, test_scenario = as_tests(SCENARIOS)
