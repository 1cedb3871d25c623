"""FSDP2 when microbatches or ranks use different parameters, against the gradients of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import compat

FP32, BF16 = MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Experts(nn.Module):
    """Of different sizes, which two ranks do not divide. `d` is a group of its own."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(2, width) for width in (3, 1, 4, 3))

    def forward(self, x, names):
        return sum(getattr(self, name)(x).float().square().sum() for name in names)


def batch(rank, number):
    return torch.tensor([[1.0 + rank, 0.5 - number]], device=rank_device())


def compare(steps, switch="set_requires_gradient_sync", shape=(2,), policy=FP32):
    """`steps` holds microbatches, and each of those the experts of all ranks, or of each."""
    whole = Experts().to(rank_device())
    model = copy.deepcopy(whole)
    mesh = init_device_mesh(rank_device().type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (model.d, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    shards = list(model.parameters())
    for microbatches in steps:
        for number, names in enumerate(microbatches):
            by_rank = [names] * 2 if isinstance(names, str) else names
            getattr(model, switch)(number == len(microbatches) - 1)
            model(batch(dist.get_rank(), number), by_rank[dist.get_rank()]).backward()
            (sum(whole(batch(rank, number), by_rank[rank]) for rank in range(2)) / 2).backward()
        tolerance = 0.05 if policy.param_dtype else 1e-5
        torch.testing.assert_close(
            [p.grad if p.grad is None else p.grad.full_tensor() for p in shards],
            [p.grad for p in whole.parameters()],
            rtol=tolerance,
            atol=tolerance,
        )
        model.zero_grad()
        whole.zero_grad()


def healthy_accumulation_is_left_alone():
    compare([["abcd", "abcd"]], policy=BF16)
    compare([["abcd", "abcd"]], "set_requires_all_reduce", (2, 1))
    assert not outcome("fsdp_microbatches") and not outcome("fsdp_experts_by_rank")


def first_used_in_the_last_microbatch():
    compare([["a", "ab"], ["b", "a", "c"]], policy=BF16)
    assert bool(outcome("fsdp_microbatches")) == compat.torch_matches("<2.15")


def deferred_all_reduce():
    for shape, policy in (((2, 1), FP32), ((1, 2), BF16)):
        compare([["a", "b"], ["c", "ac", "b"], ["abc", "b"]], "set_requires_all_reduce", shape, policy)


def deferred_all_reduce_of_a_group_that_misses_the_last_microbatch():
    compare([["ad", "a"], ["a", "ad"], ["ad", "a", "ad"]], "set_requires_all_reduce", (2, 1))


def two_forwards_before_a_backward_are_not_reported():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(rank_device())
    for module in (model[1], model):
        fully_shard(module, mesh=init_device_mesh(rank_device().type, (2,)))
    (model(batch(0, 0)) - model(batch(0, 1))).sum().backward()
    assert not outcome("fsdp_experts_by_rank")


def a_parameter_that_no_rank_uses_keeps_no_gradient():
    compare([["ab"], ["abc"], ["abc"], ["ab"], ["ab"]])
    assert not outcome("fsdp_experts_by_rank")


def ranks_use_different_experts():
    for shape, policy in (((2,), FP32), ((2,), BF16), ((2, 1), FP32)):
        steps = [[("a", "bc")], [("abc", "b")], [("a", "b")], [("a", "b"), ("c", "b")], [("a", "b"), "c"]]
        compare(steps, shape=shape, policy=policy)
    compare([[("a", "b"), ("c", "b")]] * 2, "set_requires_all_reduce", (2, 1))
    assert "only other ranks" in outcome("fsdp_experts_by_rank")


def sharded(model, *children):
    mesh = init_device_mesh(rank_device().type, (2,))
    for module in (*children, model.to(rank_device())):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


def hooks_run_for_the_parameters_that_any_rank_used():
    model, seen = sharded(Experts()), []
    for name in "abc":
        getattr(model, name).bias.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    for names in ("abcd", "ab"[dist.get_rank()]):
        model(batch(0, 0), names).backward()
    assert sorted(seen) == [*"aabbc"]


def a_job_that_uses_every_parameter_adds_no_collective_after_its_first_step():
    model = sharded(Experts())
    counts = []
    for is_patched in (True, True, False):
        if not is_patched:
            compat.revert("fsdp_experts_by_rank")
        before = dist.group.WORLD._get_sequence_number_for_group()
        model(batch(0, 0), "abcd").backward()
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    assert counts[1] == counts[2] > 0


def one_rank_takes_an_input_gradient():
    whole = Experts().to(rank_device())
    model, x = sharded(copy.deepcopy(whole)), batch(0, 0).requires_grad_()
    loss = model(x, "ab")
    if dist.get_rank() == 0:
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(whole(x, "ab"), x))


def experts_that_are_sharded_one_by_one_raise():
    model = Experts()
    sharded(model, model.a, model.d)
    with pytest.raises(RuntimeError, match="all ranks must run the same sharded modules"):
        model(batch(0, 0), "ad"[dist.get_rank()]).backward()


failures, test_scenario = as_tests(
    [
        healthy_accumulation_is_left_alone,
        first_used_in_the_last_microbatch,
        deferred_all_reduce,
        a_parameter_that_no_rank_uses_keeps_no_gradient,
        ranks_use_different_experts,
        hooks_run_for_the_parameters_that_any_rank_used,
        a_job_that_uses_every_parameter_adds_no_collective_after_its_first_step,
        one_rank_takes_an_input_gradient,
        experts_that_are_sharded_one_by_one_raise,
        deferred_all_reduce_of_a_group_that_misses_the_last_microbatch,
        # Stock 2.6 raises for it on the CPU.
        *[two_forwards_before_a_backward_are_not_reported] * compat.torch_matches(">=2.7"),
    ]
)
