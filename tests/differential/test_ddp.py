"""Generated DDP jobs on two ranks: stock torch, patched, and one plain process."""

import contextlib
import copy
import dataclasses
import types

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from support.differential import Comparison, jobs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

WORLD, WIDTH = 2, 16


@dataclasses.dataclass
class Box:
    value: torch.Tensor


# How to pack a tensor and to unpack it. DDP finds only the first two.
CONTAINERS = {
    "tensor": (lambda x: x, lambda x: x),
    "dict": (lambda x: {"value": [x]}, lambda packed: packed["value"][0]),
    "dataclass": (Box, lambda packed: packed.value),
    "object": (lambda x: types.SimpleNamespace(value=x), lambda packed: packed.value),
}
HIDDEN = ("dataclass", "object", "attribute")


@dataclasses.dataclass(frozen=True)
class Step:
    before: str
    # By rank, how many backwards run under `no_sync` before the last.
    unsynced: tuple[int, int]
    look: str
    update: str


@dataclasses.dataclass(frozen=True)
class Job:
    options: dict
    result_in: str
    features_in: str
    has_unused: bool
    checkpoints: bool
    keeps_graph: bool
    starts_frozen: bool
    # A static graph makes the same backwards in each step.
    ranks_with_second_loss: tuple[int, ...]
    steps: tuple[Step, ...]


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.first, self.middle, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.unused = nn.Linear(2, 2) if job.has_unused else None
        self.middle.requires_grad_(not job.starts_frozen)

    def forward(self, x):
        features = hidden = self.first(x).tanh()
        if self.job.checkpoints:
            for _ in range(2):
                hidden = checkpoint(self.middle, hidden, use_reentrant=True)
        else:
            hidden = self.middle(hidden)
        result = self.head(hidden)
        packed_features = CONTAINERS[self.job.features_in][0](features)
        if self.job.result_in == "attribute":
            self.result = result
            return None, packed_features
        return CONTAINERS[self.job.result_in][0](result), packed_features


def forward(job, call, module, rank, number):
    x = torch.linspace(-1, 1 + rank + number, 4 * WIDTH).view(4, WIDTH).requires_grad_()
    result, features = call(x)
    result = vars(module).pop("result") if result is None else CONTAINERS[job.result_in][1](result)
    return x, result.square().mean(), CONTAINERS[job.features_in][1](features)


def microbatch(job, call, module, rank, number, look, scale):
    x, loss, features = forward(job, call, module, rank, number)
    seen = []
    if look == "features" or (look == "features on one rank" and rank == 0):
        seen += torch.autograd.grad(features.sum(), x, retain_graph=True)
    elif look == "loss" and not job.checkpoints:
        seen += torch.autograd.grad(loss, [x, module.head.bias], retain_graph=True)
    elif look == "penalty":
        loss = loss + torch.autograd.grad(features.sum(), x, create_graph=True)[0].square().mean()
    if rank in job.ranks_with_second_loss:
        (scale * features.mean()).backward(retain_graph=True)
    (scale * loss).backward(retain_graph=job.keeps_graph)
    return seen


def train(job, module, call, ranks, no_sync):
    """With all ranks in one process, each loss is scaled so that the gradients add up to their mean."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
    seen, scale = {rank: [] for rank in ranks}, 1 / len(ranks)
    for step in job.steps:
        for rank in ranks:
            if step.before == "evaluate" or (step.before == "evaluate on one rank" and rank == 0):
                with torch.no_grad():
                    seen[rank].append(forward(job, call, module, rank, 7)[1])
            elif step.before == "warm up":
                microbatch(job, call, module, rank, 7, "", scale)
        if step.before == "reload":
            module.load_state_dict(copy.deepcopy(module.state_dict()))
        elif step.before == "unfreeze":
            module.requires_grad_(True)
        elif step.before == "move":
            module.double().float()
        elif step.before == "write":
            module.head.weight.detach().mul_(0.5)
        optimizer.zero_grad()
        for rank in ranks:
            for number in reversed(range(step.unsynced[rank] + 1)):
                with no_sync() if number else contextlib.nullcontext():
                    seen[rank] += microbatch(job, call, module, rank, number, step.look, scale)
        if step.update == "clip":
            nn.utils.clip_grad_value_(module.parameters(), 0.01)
        if step.update == "by hand":
            for parameter in module.parameters():
                parameter.data -= 0 if parameter.grad is None else 0.1 * parameter.grad
        else:
            optimizer.step()
    state = [(parameter.detach(), parameter.grad) for parameter in module.parameters()]
    return [(seen[rank], state) for rank in ranks]


def run(job):
    model = DistributedDataParallel(Model(job), **job.options)
    return train(job, model.module, model, [dist.get_rank()], model.no_sync)[0]


def reference(job):
    module = Model(job)
    return train(job, module, module, range(WORLD), contextlib.nullcontext)


def is_end_unknown(result_in, keeps_graph):
    """Whether nothing shows that a step's last backward is its last."""
    return result_in == "attribute" or (result_in in HIDDEN and keeps_graph)


@st.composite
def ddp_jobs(draw):
    """As DDP asks, each forward has one backward through the outputs that DDP knows."""
    is_static = draw(st.sampled_from([True, True, True, True, False]))
    finds_unused = draw(st.sampled_from([False, False, False, True]))
    options = {"static_graph": is_static, "find_unused_parameters": finds_unused}
    options |= {
        "gradient_as_bucket_view": draw(st.booleans()),
        "bucket_cap_mb": draw(st.sampled_from([1e-3, 1])),
    }
    containers = list(CONTAINERS) if is_static or not finds_unused else ["tensor", "dict"]
    result_in = draw(st.sampled_from(containers[:2] + containers * 2 + ["attribute"] * is_static))
    features_in = draw(st.sampled_from(containers))
    may_add_loss = is_static and features_in in HIDDEN
    keeps_graph = draw(st.sampled_from([False] * 5 + [True]))
    may_be_uneven = not finds_unused and not is_end_unknown(result_in, keeps_graph)
    counts = [(0, 0)] * 8 + [(1, 1), (2, 2)] + [(2, 0)] * may_be_uneven
    checkpoints = is_static and draw(st.sampled_from([False, False, True]))
    looks = ["", "features", "features on one rank", "loss", "penalty"]
    # DDP joins the outputs that it knows in one node, and a reentrant checkpoint refuses `autograd.grad`.
    if checkpoints and result_in not in HIDDEN and features_in not in HIDDEN:
        looks = [""]
    steps = st.builds(
        Step,
        st.sampled_from(
            ["", "evaluate", "evaluate on one rank", "warm up", "reload", "write", "unfreeze", "move"]
        ),
        st.sampled_from(counts),
        st.sampled_from(looks),
        st.sampled_from(["step", "step", "clip", "by hand"]),
    )
    return Job(
        options,
        result_in,
        features_in,
        has_unused=(is_static or finds_unused) and draw(st.booleans()),
        checkpoints=checkpoints,
        keeps_graph=keeps_graph,
        starts_frozen=draw(st.sampled_from([False, False, True])),
        ranks_with_second_loss=draw(st.sampled_from([(), (), (0, 1), (0,)])) if may_add_loss else (),
        steps=tuple(draw(st.lists(steps, min_size=2, max_size=3))),
    )


@pytest.fixture(scope="module")
def comparison():
    with Comparison(WORLD, stock_seconds=2) as comparison:
        yield comparison


MOVED_WITH_UNEVEN_MICROBATCHES = Job(
    {"static_graph": True, "find_unused_parameters": False},
    "tensor",
    "tensor",
    has_unused=False,
    checkpoints=False,
    keeps_graph=False,
    starts_frozen=True,
    ranks_with_second_loss=(),
    steps=(Step("unfreeze", (0, 0), "", "step"), Step("move", (2, 0), "", "step")),
)


@jobs(30)
@example(job=MOVED_WITH_UNEVEN_MICROBATCHES)
@given(job=ddp_jobs())
def test_jobs(comparison, job):
    # With both options the first microbatch is averaged by itself, which reorders a sum.
    reorders = job.options["static_graph"] and job.options["find_unused_parameters"]
    causes = ["ddp_dataclass_output: with static_graph=True"] * is_end_unknown(job.result_in, job.keeps_graph)
    # A rank cannot tell which of its backwards matches the only one of another rank.
    if job.starts_frozen and job.ranks_with_second_loss == (0,):
        causes.append("was unfrozen or added after the DDP wrap")
    comparison.check(job, run, reference, reorders=reorders, causes=causes)
