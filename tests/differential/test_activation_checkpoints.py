"""Generated blocks under each kind of activation checkpoint, against the same blocks with none."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.differential import Comparison, jobs
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
# Wide enough that the 5 KB of a generator's state are no part of a peak.
WIDTH = 256


@pytest.fixture(scope="module")
def comparison():
    with Comparison() as made:
        yield made


def with_scale(layer, x):
    with torch.no_grad():
        scale = x.abs().max() + 1
    return layer(x) / scale


LAYERS = {
    "linear": lambda layer, x: layer(x),
    "tanh": lambda layer, x: x.tanh(),
    "dropout": lambda layer, x: F.dropout(x, 0.5),
    "noise": lambda layer, x: x * torch.rand_like(x),
    "scores": lambda layer, x: (x @ x.t() / WIDTH).softmax(-1) @ x,
    "no_grad": with_scale,
    "batch norm": lambda layer, x: layer.norm(x),
}


def saving(*ops):
    contexts = functools.partial(create_selective_checkpoint_contexts, list(ops))
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


plain = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "plain": plain,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nested": lambda block, x: plain(plain, block, x),
    "saves products": saving(aten.addmm.default, aten.mm.default),
    "saves draws": saving(aten.rand_like.default),
}
# Where the compiler stands. These backends draw eager's numbers.
COMPILED = [None] * 5 + ["inside", "around"]


def train(job, is_reference):
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in job["blocks"])
    for layer in layers:
        layer.norm = nn.BatchNorm1d(WIDTH, affine=False)

    def wrapped(layer, names, kind):
        def block(x):
            for name in names:
                x = LAYERS[name](layer, x)
            return x.sin()

        if is_reference:
            return block
        if job["compiled"] == "inside" and not kind.startswith("saves"):
            block = torch.compile(block, backend="aot_eager")
        run = functools.partial(CHECKPOINTS[kind], block)
        return torch.compile(lambda x: run(x), backend="eager") if job["compiled"] == "around" else run

    blocks, seen = [wrapped(layer, *spec) for layer, spec in zip(layers, job["blocks"], strict=True)], []
    layers[0].requires_grad_(not job["freezes"])
    for call, sizes in job["steps"]:
        inputs = [torch.rand(rows, WIDTH, requires_grad=True) for rows in sizes]
        with torch.set_grad_enabled(call != "no_grad"):
            loss = sum(functools.reduce(lambda x, block: block(x), blocks, x).mean(1).sum() for x in inputs)
        if call != "no_grad":
            loss.backward()
        gradients = [None if x.grad is None else x.grad.clone() for x in (*inputs, *layers.parameters())]
        seen.append((loss, gradients, [each.clone() for each in layers.buffers()], torch.rand(())))
    return seen


def checkpointed(job):
    return train(job, is_reference=False)


def without_checkpoints(job):
    return [train(job, is_reference=True)]


block = st.tuples(
    st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=4), st.sampled_from(list(CHECKPOINTS))
)
step = st.tuples(
    st.sampled_from(["train", "train", "no_grad"]),
    st.lists(st.sampled_from([256, 384]), min_size=1, max_size=2),
)
models = st.fixed_dictionaries(
    {
        "blocks": st.lists(block, min_size=1, max_size=2),
        "steps": st.lists(step, min_size=1, max_size=2),
        "compiled": st.sampled_from(COMPILED),
        "freezes": st.booleans(),
    }
)


@jobs(30)
@given(job=models)
def test_checkpointed_steps(job, comparison):
    comparison.check_compiled(job, checkpointed, without_checkpoints)
