import functools

import pytest
import torch
import torch.nn.functional as F
from support.compiling import Partitioned
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import compat
from compat._engine.outcomes import what_mattered

NAME = "checkpoint_eager_backend"
SELECTIVE = {
    "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
}


def block(x):
    return F.dropout(x.sin() * torch.rand_like(x), 0.5)


def two_blocks(**options):
    return lambda x: checkpoint(block, checkpoint(block, x, **options), **options)


def step(function, device):
    torch.manual_seed(0)
    x = torch.ones(64, device=device, requires_grad=True)
    y = function(x)
    y.sum().backward()
    return y, x.grad, torch.rand(4, device=device)


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": False}, {"use_reentrant": True}, {"use_reentrant": False, **SELECTIVE}],
    ids=["plain", "reentrant", "selective"],
)
def test_equals_eager(options, device):
    compiled = torch.compile(two_blocks(**options), backend="eager", fullgraph=True)
    torch.testing.assert_close(step(compiled, device), step(two_blocks(**options), device))
    assert bool(what_mattered(NAME)) == ("context_fn" in options or compat.torch_matches(">=2.12"))


def test_the_caller_may_still_turn_it_off(device):
    function = two_blocks(use_reentrant=False, preserve_rng_state=False, **SELECTIVE)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    torch.testing.assert_close(step(compiled, device), step(function, device))
    assert not what_mattered(NAME)


def test_aot_autograd_traces_the_same_graphs(device):
    def graphs():
        compiled = Partitioned(lambda x: checkpoint(torch.cos, x.exp(), use_reentrant=False, **SELECTIVE))
        step(compiled, device)
        return compiled.forward.code, compiled.backward.code

    patched = graphs()
    compat.revert_all()
    assert patched == graphs()
