"""Jobs that read, save and resume an optimizer or a schedule, against the same job unbroken."""

import copy
import functools
import tempfile
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from support.differential import BadInput, Comparison, jobs
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler as schedules

# Wide enough that a copy of the random generator's 5 kB is no rise of the peak.
WIDTH = 192


class Counting(optim.Optimizer):
    """Like those of other libraries, it counts in its group and on itself, and saves both counts."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        self.count += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in [p for p in group["params"] if p.grad is not None]:
                scale = self.state[p].setdefault("scale", torch.ones_like(p))
                scale.mul_(0.5).add_(p.grad.abs())
                p -= group["lr"] * p.grad / scale / (group["count"] + self.count)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.count = self.param_groups[0].get("count", 0)


KINDS = {
    "Adam": functools.partial(optim.Adam, weight_decay=0.1),
    "AdamW": functools.partial(optim.AdamW, amsgrad=True, foreach=True),
    "NAdam": optim.NAdam,
    "Adagrad": optim.Adagrad,
    "SGD": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "Rprop": optim.Rprop,
    "dampened": functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    "counting": Counting,
}
# No saved values say "never updated" for these, so a resume cannot tell the dummy step's from real ones.
WITHOUT_STARTING_VALUES = ("Rprop", "dampened", "counting")


@dataclass(frozen=True)
class Resume:
    through: str
    warms_up: bool
    strict: bool
    loses: str


@dataclass(frozen=True)
class Job:
    kind: str
    dtype: torch.dtype
    flatten: bool
    calls: tuple


layers = st.sampled_from(["ab", "ab", "a", "b"])
resumes = st.builds(
    Resume,
    through=st.sampled_from(["dcp", "dcp", "memory"]),
    warms_up=st.booleans(),
    strict=st.booleans(),
    loses=st.sampled_from(["", "", "b"]),
)
calls = st.one_of(
    st.tuples(st.sampled_from(["train", "train", "backward", "closure"]), layers),
    st.tuples(st.sampled_from(["read", "read", "step", "zero_grad", "decay"]), st.none()),
    st.tuples(st.just("freeze"), st.sampled_from(["", "b"])),
    st.tuples(st.just("resume"), resumes),
)


@st.composite
def training_jobs(draw):
    kind = draw(st.sampled_from(list(KINDS)))
    start = draw(st.sampled_from([[], [("backward", "ab"), ("read", None)], [("train", "ab")]]))
    chosen = [*start, *draw(st.lists(calls, min_size=1, max_size=5))]
    if kind in WITHOUT_STARTING_VALUES and any(name == "resume" for name, _ in chosen):
        chosen.insert(0, ("train", draw(st.sampled_from(["a", "ab"]))))
    # A load casts the state to the weights' dtype, which rounds what NAdam keeps in float32.
    dtype = draw(st.sampled_from([torch.float32, torch.float32 if kind == "NAdam" else torch.float16]))
    return Job(kind, dtype, draw(st.booleans()), tuple(chosen))


class Training:
    def __init__(self, job):
        self.job = job
        self.model = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "ab"}).to(job.dtype)
        self.optimizer = KINDS[job.kind](self.model.parameters(), lr=0.01)

    def backward(self, names):
        for weight in [self.model[name].weight for name in names]:
            if weight.requires_grad:
                (weight.square() + weight).sum().backward()

    def step(self, _=None):
        if any(parameter.grad is not None for parameter in self.model.parameters()):
            self.optimizer.step()

    def zero_grad(self, _=None):
        self.optimizer.zero_grad()

    def train(self, names):
        self.backward(names)
        self.step()
        self.zero_grad()

    def closure(self, names):
        self.optimizer.step(lambda: self.backward("a" + names))

    def decay(self, _):
        self.optimizer.param_groups[0]["lr"] /= 2

    def freeze(self, names):
        self.model["b"].requires_grad_("b" not in names)

    def run(self):
        for name, argument in self.job.calls:
            getattr(self, name)(argument)
        self.freeze("")
        for _ in range(2):
            self.train("ab")
        return [parameter.detach() for parameter in self.model.parameters()]

    def loses(self, resume):
        """A job cannot be blamed for the loss of state that it does not have, or will never need."""
        return resume.loses and self.model["b"].weight.requires_grad and self.has_updated_both

    @property
    def has_updated_both(self):
        return self.job.calls[0] == ("train", "ab") and self.job.kind not in ("SGD", "Adagrad")


class Unbroken(Training):
    def read(self, _):
        """A read changes nothing."""

    def resume(self, resume):
        self.zero_grad()
        if self.loses(resume):
            if resume.strict:
                raise BadInput("the checkpoint has lost state")
            self.optimizer.state.pop(self.model["b"].weight, None)


class Interrupted(Training):
    def options(self, strict=True):
        return StateDictOptions(flatten_optimizer_state_dict=self.job.flatten, strict=strict)

    def read(self, _=None, strict=True):
        return get_optimizer_state_dict(self.model, self.optimizer, options=self.options(strict))

    def resume(self, resume):
        saved = self.read()
        if self.loses(resume) and self.job.flatten:
            saved = {key: value for key, value in saved.items() if not key.startswith("state.b.")}
        elif self.loses(resume):
            saved["state"].pop("b.weight", None)
        weights = copy.deepcopy(self.model.state_dict())
        self.zero_grad()
        self.optimizer = KINDS[self.job.kind](self.model.parameters(), lr=0.01)
        self.backward("ab" if resume.warms_up else "")
        if resume.through == "dcp":
            with tempfile.TemporaryDirectory() as folder:
                dcp.save({"optimizer": saved}, checkpoint_id=folder)
                saved = self.read(strict=resume.strict)
                dcp.load({"optimizer": saved}, checkpoint_id=folder)
        set_optimizer_state_dict(self.model, self.optimizer, saved, options=self.options(resume.strict))
        self.model.load_state_dict(weights)
        self.zero_grad()


def interrupted(job):
    return Interrupted(job).run()


def unbroken(job):
    return [Unbroken(job).run()]


@pytest.fixture(scope="module")
def comparison():
    with Comparison() as comparison:
        yield comparison


def may_hold_starting_values(job):
    """They take memory while a state dict lives, which is the price of a checkpoint that stock can load."""
    return job.calls[0] != ("train", "ab") or any(name == "resume" and how.loses for name, how in job.calls)


@jobs(60)
@given(training_jobs())
def test_training(comparison, job):
    comparison.check(
        job,
        interrupted,
        unbroken,
        tolerance=0,
        causes=["strict=False"],
        peak=not may_hold_starting_values(job),
    )


@jobs(15)
@given(st.sampled_from(list(KINDS)), st.booleans(), resumes)
def test_checkpoints_that_lost_state(comparison, kind, flatten, resume):
    job = Job(kind, torch.float32, flatten, (("train", "ab"), ("resume", replace(resume, loses="b"))))
    comparison.check(job, interrupted, unbroken, tolerance=0, causes=["strict=False"], peak=False)


PHASES = {
    "linear": functools.partial(schedules.LinearLR, start_factor=0.1, total_iters=3),
    "exponential": functools.partial(schedules.ExponentialLR, gamma=0.5),
    "cosine": functools.partial(schedules.CosineAnnealingLR, T_max=20),
    "stairs": functools.partial(schedules.StepLR, step_size=2),
    "lambda": functools.partial(schedules.LambdaLR, lr_lambda=lambda step: 1 / (step + 1)),
}
STEPS = 10


@dataclass(frozen=True)
class Schedule:
    phases: list
    milestones: list
    is_tensor: bool
    resumes_at: int
    resumes_by: str


@st.composite
def schedule_jobs(draw):
    phases = draw(st.lists(st.sampled_from(list(PHASES)), min_size=1, max_size=3))
    count = len(phases) - 1
    milestones = sorted(draw(st.lists(st.integers(0, 7), min_size=count, max_size=count, unique=True)))
    by = draw(
        st.sampled_from(
            ["state", "last_epoch", "every last_epoch", "last_epoch and state", "scheduler's state"]
        )
    )
    return Schedule(phases, milestones, draw(st.booleans()), draw(st.integers(1, STEPS)), by)


def sgd(rate):
    return optim.SGD([torch.ones(1)], lr=rate)


def sequence(job, optimizer, last_epoch=-1):
    own = last_epoch if job.resumes_by == "every last_epoch" else -1
    phases = [PHASES[name](optimizer, last_epoch=own) for name in job.phases]
    return schedules.SequentialLR(optimizer, phases, job.milestones, last_epoch)


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(float(scheduler.optimizer.param_groups[0]["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def resumed_rates(job):
    old = sequence(job, sgd(torch.tensor(1.0, dtype=torch.float64) if job.is_tensor else 1.0))
    seen = rates(old, job.resumes_at)
    optimizer_state, scheduler_state = copy.deepcopy((old.optimizer.state_dict(), old.state_dict()))
    optimizer = sgd(1.0)
    optimizer.load_state_dict(optimizer_state)
    new = sequence(job, optimizer, job.resumes_at - 1 if "last_epoch" in job.resumes_by else -1)
    if "state" in job.resumes_by:
        if job.resumes_by != "scheduler's state":
            optimizer.load_state_dict(optimizer_state)
        new.load_state_dict(scheduler_state)
    return seen + rates(new, STEPS - job.resumes_at)


def rates_of_each_phase_alone(job):
    seen = []
    for name, end in zip(job.phases, [*job.milestones, STEPS], strict=True):
        seen += rates(PHASES[name](sgd(1.0)), end - len(seen))
    return [seen]


@jobs(100)
@given(schedule_jobs())
def test_schedules(comparison, job):
    comparison.check(job, resumed_rates, rates_of_each_phase_alone, tolerance=1e-12, peak=False)
