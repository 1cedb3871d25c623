"""The eager FSDP2 patches: sharded gradients against those of the unsharded model."""

import copy
import dataclasses
from typing import Any

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device, run_ranks, two_ranks_or_the_only_gpu
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import compat
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu

pytestmark = pytest.mark.cuda_critical

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@dataclasses.dataclass
class Box:
    value: Any
    other: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBox:
    value: Any


class Outputs(dict):
    pass


def cyclic(x):
    box = Box(x)
    box.other = box
    return box


class Block(nn.Module):
    def __init__(self, unpack=lambda x: x, pack=lambda x: x):
        super().__init__()
        self.layer, self.unpack, self.pack = nn.Linear(4, 4), unpack, pack

    def forward(self, x):
        return self.pack(self.layer(self.unpack(x)).tanh())


class UpdatesItsInput(Block):
    def forward(self, box):
        box.value = self.layer(box.value)
        return box.value


class Model(nn.Module):
    def __init__(self, blocks, run):
        super().__init__()
        self.blocks, self.run, self.scale = nn.ModuleList(blocks), run, nn.Parameter(torch.ones(4))

    def forward(self, x, **options):
        return self.run(x * self.scale, *self.blocks, **options).float().square().sum()


def shard(model, block_policy=MixedPrecisionPolicy()):  # noqa: B008
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    # On the CPU, 2.6 takes a second gather for an in-place change of the saved weights.
    reshard = rank_device().type != "cpu" or compat.torch_matches(">=2.7")
    for block in model.to(rank_device()).blocks:
        fully_shard(block, mesh=mesh, mp_policy=block_policy, reshard_after_forward=reshard)
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


def batch(rank):
    return torch.linspace(-1, 1 + rank, 8, device=rank_device()).view(2, 4)


def compare(model, policy=MixedPrecisionPolicy(), before=None, microbatches=({},)):  # noqa: B008
    whole, sharded = copy.deepcopy(model).to(rank_device()).requires_grad_(), shard(model, policy)
    if before:
        before(sharded)
    parameters, world = list(sharded.parameters()), dist.get_world_size()
    for number, options in enumerate(microbatches, 1):
        sharded.set_requires_gradient_sync(number == len(microbatches))
        sharded(batch(dist.get_rank()), **options).backward()
        (sum(whole(batch(rank), **options) for rank in range(world)) / world).backward()
    tolerance = 0.1 if policy.param_dtype else 1e-5
    torch.testing.assert_close(
        [p.grad if p.grad is None else p.grad.full_tensor() for p in parameters],
        [p.grad for p in whole.parameters()],
        rtol=tolerance,
        atol=tolerance,
    )


def through(pack, unpack):
    compare(Model([Block(unpack, pack), Block(unpack, pack)], lambda x, a, b: unpack(b(a(pack(x))))))


def dataclass_between_blocks():
    through(Box, lambda box: box.value)


def frozen_dataclass_in_containers():
    through(lambda x: {"a": [FrozenBox((Box(x),))]}, lambda packed: packed["a"][0].value[0].value)


def dict_subclass():
    compare(Model([Block(pack=lambda x: Outputs(logits=x))], lambda x, a: a(x)["logits"]))


def dataclass_inputs_let_a_block_reduce_early():
    reduced = []

    def run(x, a, b):
        x.register_hook(lambda _: reduced.append(weight.grad is not None))
        return b(Box(a(x)))

    model = shard(Model([Block(), Block(unpack=lambda box: box.value)], run))
    weight = model.blocks[1].layer.weight
    model(batch(0)).backward()
    assert reduced == [True]


def cyclic_dataclass():
    compare(Model([Block(pack=cyclic)], lambda x, a: a(x).value))


def the_callers_dataclass_is_kept():
    def run(x, block):
        block(box := Box(x, other := x * 2))
        assert box.other is other
        return box.value + box.other

    compare(Model([UpdatesItsInput()], run))


def accumulation_with_a_child_that_never_runs():
    compare(Model([Block(), Block()], lambda x, used, idle: used(x)), BF16, microbatches=({}, {}))


def accumulation_with_a_child_that_runs_late():
    model = Model([Block(), Block()], lambda x, a, b, both: b(a(x)) if both else a(x))
    compare(model, BF16, microbatches=({"both": False}, {"both": True}))


def accumulation_with_a_child_that_runs_early():
    for policy in (BF16, MixedPrecisionPolicy()):
        model = Model([Block(), Block()], lambda x, a, b, both: b(a(x)) if both else a(x))
        compare(model, policy, microbatches=({"both": True}, {"both": False}))


def checkpoint_with_keyword_input():
    compare(Model([Block()], lambda x, a: checkpoint(a, x=x, use_reentrant=False)), BF16)


def checkpoint_with_output_cast():
    def region(x, block):
        return (y := block(x)), y.sin()

    def run(x, block):
        # With the second result unused, the rerun starts inside the block and goes on past its end.
        return checkpoint(region, x, block, use_reentrant=False)[0]

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    compare(Model([Block()], run), policy)


def frozen_first_forward(model):
    model.blocks.requires_grad_(False)
    model(batch(0)).backward()
    model.zero_grad()
    model.requires_grad_(True)


def unfreeze():
    compare(Model([Block()], lambda x, a: a(x)), BF16, before=frozen_first_forward)


def unfreeze_keeps_the_reduce_dtype():
    model = shard(Model([Block()], lambda x, a: a(x)), MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))
    frozen_first_forward(model)
    model(batch(dist.get_rank())).backward()
    gradient = model.blocks[0].layer.weight.grad.to_local()
    assert gradient.count_nonzero() and torch.equal(gradient, gradient.bfloat16().float())


class HandsOn(Block):
    def forward(self, x, box):
        return self.layer(x + box.value), box


def blocks_that_hand_on_a_dataclass_are_not_gathered_again():
    gathered = []

    def run(x, *blocks):
        box = Box(x.sin())
        x.register_hook(lambda _: gathered.extend(not isinstance(b.layer.weight, DTensor) for b in blocks))
        for block in blocks:
            x, box = block(x, box)
        return x

    compare(Model([HandsOn() for _ in range(3)], run))
    assert gathered[:3] == [False] * 3


def a_dataclass_field_that_the_block_changes_in_place():
    block = Block(unpack=lambda box: box.value.relu_())
    compare(Model([block], lambda x, a: a(Box(x))))


def unfreeze_while_gathered():
    model = shard(Model([Block()], lambda x, a: a(x)).requires_grad_(False))
    shards = list(model.parameters())
    model(batch(0))
    model.requires_grad_(True)
    for _ in range(2):
        model(batch(0)).backward()
    whole = Model([Block()], lambda x, a: a(x)).to(rank_device())
    whole.load_state_dict({name: value.full_tensor() for name, value in model.state_dict().items()})
    (2 * whole(batch(0))).backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in shards], [p.grad for p in whole.parameters()])


SCENARIOS = [
    dataclass_between_blocks,
    frozen_dataclass_in_containers,
    dict_subclass,
    dataclass_inputs_let_a_block_reduce_early,
    accumulation_with_a_child_that_never_runs,
    accumulation_with_a_child_that_runs_late,
    accumulation_with_a_child_that_runs_early,
    checkpoint_with_keyword_input,
    checkpoint_with_output_cast,
    unfreeze,
    blocks_that_hand_on_a_dataclass_are_not_gathered_again,
    unfreeze_while_gathered,
    unfreeze_keeps_the_reduce_dtype,
]
# Torch's own fix, from 2.12, copies a dataclass and refuses a cycle.
SCENARIOS += [cyclic_dataclass, the_callers_dataclass_is_kept] * compat.torch_matches("<2.12")
SCENARIOS += [a_dataclass_field_that_the_block_changes_in_place] * compat.torch_matches("<2.12")


def run_scenarios():
    let_fsdp_run_on_cpu()
    compat.apply_all(strict=True)
    failures = {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            scenario()
        except Exception as error:
            failures[scenario.__name__] = repr(error)
    return failures


@pytest.fixture(scope="module")
def failures():
    return run_ranks(run_scenarios, world=two_ranks_or_the_only_gpu(), timeout=120)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario(name, failures):
    assert [rank.get(name) for rank in failures] == [None] * two_ranks_or_the_only_gpu()
