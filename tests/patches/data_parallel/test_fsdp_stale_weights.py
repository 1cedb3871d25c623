"""A sharded model's outputs after its shards are written, against an unsharded one's."""

import contextlib
import copy
import functools
import time

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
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


def dtensor_is_watched_only_while_weights_stay_gathered():
    is_watched = functools.partial(DTensor._op_dispatcher._custom_op_handlers.get, torch.ops.aten.mul_.Tensor)
    compat.revert(NAME)
    compat.apply(NAME)
    _, model = models(reshard_after_forward=False)
    assert not is_watched()
    for stop in (lambda: model(batch()).sum().backward(), lambda: compat.revert(NAME)):
        with torch.no_grad():
            model(batch())
        assert is_watched()
        stop()
        assert not is_watched()


def writes_to_local_shards():
    follow(lambda parameters: [getattr(p, "to_local", p.detach)().mul_(0.5) for p in parameters])


def a_forward_with_gradients_on_and_no_backward():
    follow(halve, torch.enable_grad, reshard_after_forward=False)


def after_write(prepare, **options):
    whole, model = models(**options)
    shards = list(model.parameters())
    prepare(model)
    with torch.no_grad():
        halve(shards)
        halve(list(whole.parameters()))
        torch.testing.assert_close(model(batch()), whole(batch()))


def weights_that_were_gathered_by_hand():
    after_write(lambda model: model.unshard())
    after_write(lambda model: model[0].unshard(async_op=True))


def weights_that_were_kept_after_the_backward():
    def prepare(model):
        model.set_reshard_after_backward(False)
        model(batch()).sum().backward()

    after_write(prepare, reshard_after_forward=False)


def weights_that_were_prefetched():
    def prepare(model):
        model.set_modules_to_forward_prefetch([model[0]])
        model.forward = lambda x: x  # so that the prefetched child does not run
        with torch.no_grad():
            model(batch())
        del model.forward

    after_write(prepare)


def a_write_between_forward_and_backward():
    whole, model = (each.requires_grad_(False) for each in models(reshard_after_forward=False))
    shards, x, inputs = list(model.parameters()), batch().requires_grad_(), batch().requires_grad_()
    loss = model(x).sum()
    whole(inputs).sum().backward()
    with torch.no_grad():
        halve(shards)
        halve(list(whole.parameters()))
        torch.testing.assert_close(model(batch()), whole(batch()))
    loss.backward()
    torch.testing.assert_close(x.grad, inputs.grad)
    torch.testing.assert_close(model(batch()), whole(batch()))


@torch.no_grad()
def one_rank_that_samples_after_a_write_raises():
    whole, model = models(reshard_after_forward=False)
    shards = list(model.parameters())
    model(batch())
    halve(shards)
    halve(list(whole.parameters()))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="other ranks have not come"):
            model(batch())
    dist.barrier()
    for module in (model, model[0]):  # as the error advises
        module.unshard()
    if dist.get_rank() == 0:
        torch.testing.assert_close(model(batch()), whole(batch()))


@torch.no_grad()
def a_write_to_one_ranks_shards_raises_there():
    _, model = models(reshard_after_forward=False)
    shards = list(model.parameters())
    model(batch())
    if dist.get_rank() == 0:
        shards[0].to_local().mul_(0.5)
    with pytest.raises(RuntimeError, match=NAME) if dist.get_rank() == 0 else contextlib.nullcontext():
        model(batch())
    dist.barrier()


@torch.no_grad()
def ranks_that_come_for_different_models_raise():
    pair = [models()[1] for _ in range(2)]
    for model in pair:
        shards = list(model.parameters())
        model(batch())
        halve(shards)
    with pytest.raises(RuntimeError, match="other ranks have not come"):
        pair[dist.get_rank()](batch())


def a_slow_rank_is_waited_for():
    def prepare(model):
        with torch.no_grad():
            model(batch())
        if dist.get_rank() == 0:
            time.sleep(2.5)

    after_write(prepare)


@torch.no_grad()
def a_write_to_the_gathered_copies_is_kept():
    whole, model = models(reshard_after_forward=False)
    for each in (whole, model):
        each(batch())
        for parameter in each.parameters():
            parameter[-1] = 2.0
        each(batch())
    saved = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(saved, dict(whole.state_dict()), rtol=0, atol=0)


@torch.no_grad()
def a_trial_write_leaves_the_shards_alone():
    for dtype in (torch.bfloat16, None):
        whole, model = models(
            reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float32)
        )
        model(batch())
        model[0].weight.add_(3).sub_(3)
        model(batch())
        if dtype is None:
            model[0].reshard()
        saved = {name: value.full_tensor() for name, value in model.state_dict().items()}
        torch.testing.assert_close(saved, dict(whole.state_dict()), rtol=0, atol=0)


@torch.no_grad()
def a_write_after_unshard_is_dropped_as_torch_documents():
    whole, model = models()
    model.unshard()
    model(batch())
    model[1].weight.zero_()
    model.reshard()
    assert torch.equal(model[1].weight.full_tensor(), whole[1].weight)


@torch.no_grad()
def writes_to_both_shards_and_copies_raise():
    _, model = models()
    shards = list(model.parameters())
    model(batch())
    halve(shards)
    model[1].weight.zero_()
    with pytest.raises(RuntimeError, match="one of the writes would be lost"):
        model(batch())


def an_optimizer_of_gathered_copies_raises():
    _, model = models(reshard_after_forward=False)
    with torch.no_grad():
        model(batch())
    optimizer = torch.optim.SGD(model.parameters())
    model(batch()).sum().backward()
    with pytest.raises(RuntimeError, match="would never train"):
        optimizer.step()


failures, test_scenario = as_tests(
    [
        every_kind_of_write,
        a_compiled_write,
        children_that_stay_gathered,
        a_frozen_teacher_with_grad_mode_on,
        an_evaluation_between_backward_and_step,
        unwritten_weights_need_no_collective,
        writes_to_local_shards,
        a_forward_with_gradients_on_and_no_backward,
        weights_that_were_gathered_by_hand,
        weights_that_were_kept_after_the_backward,
        weights_that_were_prefetched,
        a_write_between_forward_and_backward,
        one_rank_that_samples_after_a_write_raises,
        a_write_to_one_ranks_shards_raises_there,
        ranks_that_come_for_different_models_raise,
        a_slow_rank_is_waited_for,
        a_write_to_the_gathered_copies_is_kept,
        a_trial_write_leaves_the_shards_alone,
        a_write_after_unshard_is_dropped_as_torch_documents,
        writes_to_both_shards_and_copies_raise,
        an_optimizer_of_gathered_copies_raises,
        dtensor_is_watched_only_while_weights_stay_gathered,
    ]
)
