"""Chains of ops on a DTensor over two ranks, against the same chain on the whole tensor."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.differential import Comparison, jobs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.utils import clip_grad_norm_, get_total_norm

import compat

# Wide enough that the few scalars which a patch reduces are no rise of the peak.
WIDTH = 256
PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "whole": Replicate(), "sum": Partial()}


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def values(rows, seed):
    """Quarters, whose sums and products are exact in any order."""
    return torch.randint(-8, 9, (rows, WIDTH), generator=torch.Generator().manual_seed(seed)) / 4


def spread(whole, where):
    if where != "sum":
        return distribute_tensor(whole, mesh(), [PLACEMENTS[where]])
    part = values(len(whole), seed=7)
    return DTensor.from_local(whole - part if dist.get_rank() else part, mesh(), [Partial()])


def keep(whole, where):
    return whole


def gather(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def move(x, where):
    return x.redistribute(placements=[PLACEMENTS[where]]) if isinstance(x, DTensor) else x


def through_local(x):
    if not isinstance(x, DTensor):
        return 2 * x
    return DTensor.from_local(2 * x.to_local(), mesh(), x.placements, shape=x.shape, stride=x.stride())


def in_place(x, name, *args):
    x = x.clone()
    try:
        getattr(x, f"{name}_")(*args)
    except RuntimeError:
        if compat.torch_matches("<2.10"):
            raise
        return getattr(x, name)(*args)  # as torch's refusal advises
    return x


def log_on_one_rank(x):
    """What needs no other rank on stock torch."""
    if isinstance(x, DTensor) and dist.get_rank() == 0 and compat.torch_matches("<2.10"):
        with torch.no_grad():
            (0 + x.sum()).item()
            if x.placements[0].is_shard():
                get_total_norm([x]).item()
                x.mean().item()
    return x


OPS = {
    "add 0": lambda x: 0 + x,
    "add 1": lambda x: x + 1,
    "add 3": lambda x: x + 3,
    "twice": lambda x: x + x,
    "scale": lambda x: x * -2,
    "square": lambda x: x**2,
    "relu": torch.relu,
    "widen": lambda x: x.double().float(),
    "to rows": functools.partial(move, where="rows"),
    "to whole": functools.partial(move, where="whole"),
    "through local": through_local,
    "log": log_on_one_rank,
}
OPS_WITHOUT_GRADIENT = {
    "mul_": lambda x: in_place(x, "mul", 2),
    "div_": lambda x: in_place(x, "div", 1),
    "add_": lambda x: in_place(x, "add", 1),
    "clamp_": lambda x: in_place(x, "clamp", -1, 1),
    "fill_": lambda x: x.clone().fill_(2),
    "truncate": lambda x: x.long().float(),
}
ENDS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "column means": lambda x: x.mean(0),
    "all of it": lambda x: x,
}
ENDS_WITHOUT_GRADIENT = {
    "norm": torch.linalg.vector_norm,
    "max": torch.max,
    "any": lambda x: (x > 1).any(),
    "all": lambda x: (x > -2).all(),
}


@dataclass(frozen=True)
class Chain:
    rows: int
    where: str
    ops: list
    end: str
    has_gradient: bool


@st.composite
def chains(draw):
    has_gradient = draw(st.booleans())
    ops = [*OPS, *([] if has_gradient else OPS_WITHOUT_GRADIENT)]
    ends = [*ENDS, *([] if has_gradient else ENDS_WITHOUT_GRADIENT)]
    return Chain(
        rows=draw(st.sampled_from([3, 4])),
        where=draw(st.sampled_from([*PLACEMENTS, "sum"])),
        ops=draw(st.lists(st.sampled_from(ops), max_size=4)),
        end=draw(st.sampled_from(ends)),
        has_gradient=has_gradient,
    )


def run_chain(job, place=spread):
    x = start = place(values(job.rows, seed=0), job.where).requires_grad_(job.has_gradient)
    for name in job.ops:
        x = {**OPS, **OPS_WITHOUT_GRADIENT}[name](x)
    result = gather({**ENDS, **ENDS_WITHOUT_GRADIENT}[job.end](x))
    if job.has_gradient:
        result.sum().backward()
    return result + 0, gather(start.grad) + 0 if job.has_gradient else None


@dataclass(frozen=True)
class Loss:
    where: str
    ignored: frozenset
    distills: bool
    max_norm: float


losses = st.builds(
    Loss,
    where=st.sampled_from(["rows", "columns", "whole"]),
    ignored=st.frozensets(st.integers(0, 3), max_size=3),
    distills=st.booleans(),
    max_norm=st.sampled_from([0.01, 0.1, 100.0]),
)


def run_loss(job, place=spread):
    # The rows' losses lie far apart, so that a mean of the ranks' means is never nearly right.
    scales = torch.tensor([[1.0], [3.0], [7.0], [19.0]])
    logits = torch.nn.Parameter(place(scales * values(4, seed=0), job.where))
    targets = torch.tensor([-100 if row in job.ignored else row * 80 for row in range(4)])
    targets = place(targets, "rows" if job.where == "rows" else "whole")
    with loss_parallel() if job.where == "columns" and place is spread else torch.enable_grad():
        log_probabilities = logits.log_softmax(1)
        loss = gather(F.nll_loss(log_probabilities, targets))
        if job.distills:
            loss = loss - gather((place(values(4, seed=1).softmax(1), job.where) * log_probabilities).sum())
        loss.backward()
    norm = clip_grad_norm_([logits], job.max_norm).item()
    return loss + 0, norm, gather(logits.grad) + 0


def on_whole_tensors(run, job):
    return [run(job, keep)] * 2


@pytest.fixture(scope="module")
def comparison():
    with Comparison(world=2) as comparison:
        yield comparison


@jobs(60)
@given(chains())
def test_chains(comparison, job):
    comparison.check(job, run_chain, functools.partial(on_whole_tensors, run_chain))


@jobs(15)
@given(losses)
def test_losses(comparison, job):
    # Clipping adds its 1e-6 to the whole norm, where stock torch adds it to each rank's.
    reorders = compat.torch_matches("<2.11") and job.max_norm < 1
    comparison.check(job, run_loss, functools.partial(on_whole_tensors, run_loss), reorders=reorders)
