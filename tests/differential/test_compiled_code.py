"""Generated training steps under `torch.compile`, with the work that jobs do around them."""

import contextlib
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from support.differential import Comparison, jobs
from torch import nn
from torch._dynamo.backends.debugging import boxed_nop
from torch._inductor.compile_fx import compile_fx


@pytest.fixture(scope="module")
def comparison():
    with Comparison() as made:
        yield made


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.contiguous()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def running_scale(model, x):
    scaled = x * (model.scale + 1)
    model.scale.add_(0.25)
    return scaled


def with_target(model, x):
    with torch.no_grad():
        target = model.body(x)
    return model.body(2 * x) - target


def seeded_draw(x):
    own = random.Random()
    own.seed(1)
    return x * own.randint(1, 9)


def shifted(model, x):
    model.queue[1:] = model.queue[:-1].clone()
    model.queue[0] = x.detach().mean(0)
    return x + model.queue.mean(0)


LAYERS = {
    "linear": lambda model, x: model.body(x),
    "tanh": lambda model, x: x.tanh(),
    "norm": lambda model, x: F.layer_norm(x, (4,)),
    "neutral": lambda model, x: (x * torch.ones_like(x)).clone(),
    "attention": lambda model, x: (x @ x.t() / 3.0).softmax(-1) @ x,
    "Function": lambda model, x: Reverse.apply(x + 1),
    "running scale": running_scale,
    "queue": shifted,
    "target": with_target,
    "own generator": lambda model, x: x + model.own.randint(0, 3),
    "seeded draw": lambda model, x: seeded_draw(x),
    # A norm's sum is zero, so a test of the sum would choose the branch by rounding.
    "seeded draw in cond": lambda model, x: torch.cond(x[0, 0] > 0, seeded_draw, torch.neg, (x,)),
    "graph break": lambda model, x: torch._dynamo.graph_break() or x,
}
SIDE_RESULTS = {
    "detached": lambda model, x: x.detach().sum(),
    "head": lambda model, x: model.head(x),
    "root of zero": lambda model, x: (x - x.detach()).square().mean().sqrt(),
    "copy": lambda model, x: x.exp().clone().view(-1),
    "view": lambda model, x: x.t(),
}


@dataclasses.dataclass
class Results:
    loss: torch.Tensor
    side: torch.Tensor


CONTAINERS = {
    "tuple": (lambda loss, side: (loss, side), tuple),
    "dict": (lambda loss, side: {"loss": loss, "side": side}, lambda results: tuple(results.values())),
    "dataclass": (Results, lambda results: (results.loss, results.side)),
}


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.first, self.body, self.head = (nn.Linear(4, 4) for _ in range(3))
        # A norm would cancel an equal scale, and so hide that stock torch reads the wrong one.
        self.register_buffer("scale", torch.tensor([0.0, 3.0, -0.5, 1.0]))
        self.register_buffer("queue", torch.rand(3, 4))
        self.own = random.Random(0)
        self.layers = [LAYERS[name] for name in job["layers"]]
        self.side, self.pack = SIDE_RESULTS[job["side"]], CONTAINERS[job["container"]][0]

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(self, x)
        return self.pack(x.sin().mean(), self.side(self, x))


def with_inductors_passes(graph, inputs):
    """Its kernels would take too long to build."""
    return compile_fx(graph, inputs, inner_compile=lambda graph, inputs, **_: boxed_nop(graph, inputs))


BACKENDS = {"aot_eager": "aot_eager", "inductor's passes": with_inductors_passes}
CALLS = ["loss", "both", "both", "grad", "no_grad", "update the result", "freeze", "write"]


def train(job, compile):
    model, seen = Model(job), []
    run = compile(model)
    for call, rows in job["calls"]:
        if call == "freeze":
            model.body.requires_grad_(not model.body.weight.requires_grad)
        elif call == "write":
            model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()})
        with torch.no_grad() if call == "no_grad" else contextlib.nullcontext():
            loss, side = CONTAINERS[job["container"]][1](run(torch.rand(rows, 4)))
        if call == "update the result" and job["side"] == "copy":
            loss = loss + side.mul_(0.5).mean()
        elif call == "both" and job["side"] != "root of zero":
            loss = loss + side.mean()
        if call == "grad":
            seen.append(torch.autograd.grad(loss, model.first.weight))
        elif call != "no_grad":
            loss.backward()
        gradients = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
        seen.append((loss, side.clone(), gradients, [buffer.clone() for buffer in model.buffers()]))
    return seen


def compiled(job):
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return train(job, lambda model: torch.compile(model, backend=BACKENDS[job["backend"]]))


def eager(job):
    return [train(job, lambda model: model)]


steps = st.fixed_dictionaries(
    {
        "layers": st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
        "side": st.sampled_from(list(SIDE_RESULTS)),
        "container": st.sampled_from(list(CONTAINERS)),
        "backend": st.sampled_from(list(BACKENDS)),
        "calls": st.lists(
            st.tuples(st.sampled_from(CALLS), st.sampled_from([3] * 7 + [5])), min_size=1, max_size=3
        ),
    }
)


UNFREEZING = {"layers": ["linear"], "side": "head", "container": "tuple", "backend": "aot_eager"}


@jobs(10)
@example(job=UNFREEZING | {"calls": [("freeze", 3)] * 2})
@given(job=steps)
def test_compiled_steps(job, comparison):
    # Whether the result will be updated is not known when it is returned, so `inductor_aliasing` copies it.
    is_copied = job["side"] == "copy" and job["backend"] != "aot_eager"
    result_bytes = max(rows for _, rows in job["calls"]) * 4 * torch.float32.itemsize
    comparison.check_compiled(job, compiled, eager, copied=is_copied * result_bytes)


def under_autocast(calls, cache_enabled=True):
    layer, seen = nn.Linear(64, 64), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
        for call in calls:
            if call == "step":
                optimizer.step()
            elif call == "load":
                layer.load_state_dict({name: value * 0.5 for name, value in layer.state_dict().items()})
            else:
                seen.append(layer(torch.rand(64, 64)).float().square().mean())
                seen[-1].backward()
    return seen, layer.weight, layer.weight.grad


def with_no_cached_casts(calls):
    return [under_autocast(calls, cache_enabled=False)]


@jobs(20)
@given(calls=st.lists(st.sampled_from(["train", "train", "step", "load"]), min_size=1, max_size=5))
def test_one_autocast_block_around_the_job(calls, comparison):
    comparison.check(calls, under_autocast, with_no_cached_casts)
