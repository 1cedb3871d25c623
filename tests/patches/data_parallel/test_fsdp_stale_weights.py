"""A sharded model's outputs after its shards are written, against an unsharded one's."""

import copy
import functools

import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import compat

NAME = "fsdp_stale_weights"


def models(**options):
    """The head has one row, so the second rank's shards of it are empty."""
    whole = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).to(rank_device())
    model, mesh = copy.deepcopy(whole), init_device_mesh(rank_device().type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh, **options)
    return whole, fully_shard(model, mesh=mesh)


def batch():
    return torch.ones(1, 2, device=rank_device())


def follow(write, mode=torch.no_grad, trainable=True, **options):
    pair = [model.requires_grad_(trainable) for model in models(**options)]
    weights = [list(model.parameters()) for model in pair]
    for _ in range(3):
        with mode():
            torch.testing.assert_close(pair[1](batch()), pair[0](batch()))
        with torch.no_grad():
            for parameters in weights:
                write(parameters)
    assert "would have used" in outcome(NAME)


def halve(parameters):
    torch._foreach_mul_(parameters, 0.5)


def every_kind_of_write():
    follow(halve)
    follow(lambda parameters: [p.mul_(0.5) for p in parameters])
    follow(lambda parameters: [p.data.mul_(0.5) for p in parameters])
    follow(lambda parameters: parameters[-1].data.copy_(parameters[-1] * 2))


def a_compiled_write():
    follow(torch.compile(lambda parameters: [p.mul_(0.5) for p in parameters], backend="aot_eager"))


def children_that_stay_gathered():
    follow(halve, reshard_after_forward=False)


def a_frozen_teacher_with_grad_mode_on():
    follow(halve, torch.enable_grad, trainable=False)


def an_evaluation_between_backward_and_step():
    for options in ({"foreach": True}, {"fused": True}):
        outputs = []
        for model in models(reshard_after_forward=False):
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1, **options)
            model(batch()).sum().backward()
            with torch.no_grad():
                model(batch())
            optimizer.step()
            outputs.append(model(batch()))
        torch.testing.assert_close(*outputs)


@torch.no_grad()
def unwritten_weights_need_no_collective():
    (_, teacher), (_, student) = models(reshard_after_forward=False), models()
    first = teacher(batch())
    halve(list(student.parameters()))
    if dist.get_rank() == 0:  # a gather would hang
        assert torch.equal(teacher(batch()), first)
    assert not outcome(NAME)


@torch.no_grad()
def a_write_to_local_shards_is_reported():
    _, model = models()
    shards = list(model.parameters())
    model(batch())
    shards[-1].to_local().mul_(0.5)
    model(batch())
    assert "Call reshard()" in outcome(NAME)


def dtensor_is_watched_only_while_weights_stay_gathered():
    is_watched = functools.partial(DTensor._op_dispatcher._custom_op_handlers.get, torch.ops.aten.mul_.Tensor)
    compat.revert(NAME)
    compat.apply(NAME)
    _, model = models(reshard_after_forward=False)
    model(batch())
    assert not is_watched()
    for stop in (lambda: model(batch()).sum().backward(), lambda: compat.revert(NAME)):
        with torch.no_grad():
            model(batch())
        assert is_watched()
        stop()
        assert not is_watched()


failures, test_scenario = as_tests(
    [
        every_kind_of_write,
        a_compiled_write,
        children_that_stay_gathered,
        a_frozen_teacher_with_grad_mode_on,
        an_evaluation_between_backward_and_step,
        unwritten_weights_need_no_collective,
        a_write_to_local_shards_is_reported,
        dtensor_is_watched_only_while_weights_stay_gathered,
    ]
)
