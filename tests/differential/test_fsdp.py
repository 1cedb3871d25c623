"""Generated FSDP2 jobs on two ranks: stock torch, patched, and one plain process."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.differential import Comparison, jobs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import compat
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu

# Wide enough that weights, not the few flags that ride with the gradients, decide the peak.
WORLD, WIDTH = 2, 63


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Outputs(dict):
    pass


CONTAINERS = {
    "tensor": (lambda x: x, lambda x: x),
    "dict": (lambda x: {"value": [x]}, lambda packed: packed["value"][0]),
    "dataclass": (Box, lambda packed: packed.value),
    "dict subclass": (lambda x: Outputs(value=x), lambda packed: packed["value"]),
}


@dataclasses.dataclass(frozen=True)
class Job:
    mesh: tuple[int, ...]
    depth: int
    reshards: bool
    prefetches: bool
    checkpoints: bool
    widens: bool
    values_in: str
    condition_in: str
    # Each is the name of a method of `Session`, and its arguments.
    calls: tuple[tuple, ...]


class Block(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.a, self.b = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, packed, condition, experts):
        pack, unpack = CONTAINERS[self.job.values_in]
        x = unpack(packed) + CONTAINERS[self.job.condition_in][1](condition)
        return pack(sum(getattr(self, name)(x) for name in experts).tanh()), condition


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.scale = nn.Parameter(torch.rand(WIDTH))
        self.blocks = nn.ModuleList(Block(job) for _ in range(job.depth))

    def forward(self, x, experts, depth):
        condition = CONTAINERS[self.job.condition_in][0](x.sin() * self.scale)
        packed = CONTAINERS[self.job.values_in][0](x * self.scale)
        for block in self.blocks[:depth]:
            call = (
                functools.partial(checkpoint, block, use_reentrant=False) if self.job.checkpoints else block
            )
            packed, condition = call(packed, condition, experts)
        return packed


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Session:
    """The calls of a job. In the reference one process plays all ranks, and the model is not sharded."""

    def __init__(self, job, model, ranks):
        self.job, self.model, self.ranks = job, model, ranks
        self.is_sharded = len(ranks) == 1
        self.weights = dict(model.named_parameters())
        self.optimizer = torch.optim.SGD(self.weights.values(), lr=0.5, weight_decay=0.1, foreach=True)
        self.seen = {rank: [] for rank in ranks}

    def loss(self, rank, experts="ab", depth=None, weights=None):
        x = torch.linspace(-1, 1 + rank, WIDTH).view(1, WIDTH).requires_grad_()
        arguments = (x, experts, depth)
        packed = (
            torch.func.functional_call(self.model, weights, arguments) if weights else self.model(*arguments)
        )
        return x, CONTAINERS[self.job.values_in][1](packed).float().square().sum()

    def accumulate(self, microbatches, switch):
        for number, (experts_by_rank, depth) in enumerate(microbatches, 1):
            if self.is_sharded:
                getattr(self.model, switch)(number == len(microbatches))
            for rank in self.ranks:
                (self.loss(rank, experts_by_rank[rank], depth)[1] / len(self.ranks) / WIDTH).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, *how):
        self.accumulate(*how)
        self.step()

    def evaluate(self, with_gradients, depth=None, only=range(WORLD)):
        with torch.set_grad_enabled(with_gradients):
            for rank in set(self.ranks) & set(only):
                self.seen[rank].append(self.loss(rank, depth=depth)[1].detach())

    def sample_on_one_rank(self, write):
        """Only a model that stays gathered can run on one rank."""
        self.evaluate(False)
        if write:
            self.write(write)
        self.evaluate(False, only=range(WORLD) if self.job.reshards else [0])

    @torch.no_grad()
    def write(self, how):
        weights = list(self.weights.values())
        if how == "foreach":
            torch._foreach_mul_(weights, 0.75)
        elif how == "data":
            weights[1].data.mul_(0.5)
        else:
            local(weights[-1]).mul_(0.5)

    def write_before_backward(self, how):
        """The input's gradient is that of the weights which the forward used."""
        flags = [weight.requires_grad for weight in self.weights.values()]
        self.set_trainable([False] * len(flags))
        old = None if self.is_sharded else {name: weight.clone() for name, weight in self.weights.items()}
        losses = [self.loss(rank, weights=old) for rank in self.ranks]
        # Weights that are gathered anew for the backward cannot be the forward's, nor can recomputed ones.
        if not self.job.reshards and not self.job.checkpoints:
            self.write(how)
            self.evaluate(False)
        for rank, (x, loss) in zip(self.ranks, losses, strict=True):
            loss.backward()
            self.seen[rank].append(x.grad)
        self.set_trainable(flags)

    def set_trainable(self, flags):
        for weight, flag in zip(self.weights.values(), flags, strict=True):
            weight.requires_grad_(flag)

    def freeze(self, name, is_frozen):
        self.model.get_submodule(name).requires_grad_(not is_frozen)

    def input_gradient(self):
        for rank in self.ranks:
            x, loss = self.loss(rank)
            self.seen[rank] += torch.autograd.grad(loss, x)

    def gather(self):
        if self.is_sharded:
            self.model.unshard()

    def reload(self):
        self.model.load_state_dict({name: 0.75 * value for name, value in self.model.state_dict().items()})

    def play(self):
        for name, *arguments in self.job.calls:
            getattr(self, name)(*arguments)
        state = [(weight, weight.grad) for weight in self.weights.values()]
        return [
            (self.seen[rank], [[self.part(each, rank) for each in pair] for pair in state])
            for rank in self.ranks
        ]

    def part(self, tensor, rank):
        if tensor is None or self.is_sharded:
            return local(tensor)
        return tensor.chunk(self.job.mesh[-1])[rank % self.job.mesh[-1]]


@functools.cache
def mesh_of(shape):
    let_fsdp_run_on_cpu()
    compat.apply("gloo_avg")  # where it is selected, no FSDP2 job on gloo is healthy without it
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def run(job):
    model = Model(job)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64 if job.widens else None)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh_of(job.mesh), reshard_after_forward=job.reshards, mp_policy=policy)
    for block, following in zip(model.blocks, model.blocks[1:] if job.prefetches else (), strict=False):
        block.set_modules_to_forward_prefetch([following])
    return Session(job, model, [dist.get_rank()]).play()[0]


def reference(job):
    return Session(job, Model(job), range(WORLD)).play()


@st.composite
def fsdp_jobs(draw):
    mesh = draw(st.sampled_from([(2,), (2,), (2,), (2, 1), (1, 2)]))
    # On the CPU, 2.6 takes a second gather for an in-place change of the saved weights.
    reshards = compat.torch_matches(">=2.7") and draw(st.booleans())
    experts = st.sampled_from([("ab", "ab")] * 12 + [("a", "a"), ("b", "b"), ("a", "b"), ("ab", "b")])
    depth = st.sampled_from([None, None, None, 1])
    switches = ["set_requires_gradient_sync"] + ["set_requires_all_reduce"] * (len(mesh) == 2)
    training = (
        st.lists(st.tuples(experts, depth), min_size=1, max_size=2).map(tuple),
        st.sampled_from(switches),
    )
    writes = st.sampled_from(["foreach", "data", "local"])
    arguments = {
        "train": training,
        "accumulate": training,
        "step": (),
        "evaluate": (st.booleans(), depth),
        "sample_on_one_rank": (st.sampled_from(["foreach", ""]),),
        "write": (writes,),
        "write_before_backward": (writes,),
        "freeze": (st.sampled_from(["blocks.0", "blocks.1.a"]), st.booleans()),
        "input_gradient": (),
        "gather": (),
        "reload": (),
    }
    calls = {name: st.tuples(st.just(name), *each) for name, each in arguments.items()}
    frequent = ["train", "train", "evaluate", "write", "sample_on_one_rank"]
    names = draw(st.lists(st.sampled_from([*frequent, *calls]), min_size=1, max_size=3))
    return Job(
        mesh,
        depth=draw(st.sampled_from([2, 2, 2, 4])),
        reshards=reshards,
        prefetches=draw(st.booleans()),
        checkpoints=draw(st.sampled_from([False, False, True])),
        widens=draw(st.sampled_from([False, False, True])),
        values_in=draw(st.sampled_from(["tensor", *CONTAINERS])),
        condition_in=draw(st.sampled_from(list(CONTAINERS))),
        calls=tuple(draw(calls[name]) for name in [*names, "accumulate"]),
    )


@pytest.fixture(scope="module")
def comparison():
    with Comparison(WORLD, stock_seconds=2) as comparison:
        yield comparison


@jobs(25)
@given(job=fsdp_jobs())
def test_jobs(comparison, job):
    samples_after_write = ("sample_on_one_rank", "foreach") in job.calls
    comparison.check(job, run, reference, causes=["fsdp_stale_weights: the shards"] * samples_after_write)


def tied(job, shards=True):
    groups, ties_again, trains = job
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    model[2].weight = model[0].weight.requires_grad_(trains)
    for module in [*([model[place] for place in group] for group in groups), model] if shards else ():
        fully_shard(module, mesh=mesh_of((WORLD,)), reshard_after_forward=False)
    if ties_again:
        model[2].weight = model[0].weight
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        losses.append(model(torch.ones(WIDTH)).square().sum() / 4)
        losses[-1].backward()
        optimizer.step()
    return losses, model(torch.eye(WIDTH))


def tied_in_one_process(job):
    return [tied(job, shards=False)] * WORLD


@jobs(8)
@given(job=st.tuples(st.sampled_from([[], [[1]], [[0]], [[0], [2]]]), st.booleans(), st.booleans()))
def test_tied_weights(comparison, job):
    comparison.check(job, tied, tied_in_one_process, causes=["shared"])
