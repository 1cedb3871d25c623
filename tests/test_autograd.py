import subprocess
import sys

import torch
from torch._dynamo import compiled_autograd

import compat
from compat import compiled_autograd_enabled


def enabled():
    return compiled_autograd._enable(lambda graph: graph)


def test_follows_nested_contexts():
    assert compiled_autograd_enabled() is False
    with enabled():
        assert compiled_autograd_enabled() is True
        with compiled_autograd._disable():
            assert compiled_autograd_enabled() is False
        assert compiled_autograd_enabled() is True
    assert compiled_autograd_enabled() is False


def test_true_when_forced_eager():
    with torch.compiler.set_stance("force_eager"), enabled():
        assert not compiled_autograd.compiled_autograd_enabled
        assert compiled_autograd_enabled() is True


def test_true_while_a_compiled_backward_runs(device):
    seen = []

    def compiler(graph):
        def run(*args):
            seen.append((compiled_autograd.compiled_autograd_enabled, compiled_autograd_enabled()))
            return graph(*args)

        return run

    with compiled_autograd._enable(compiler):
        torch.ones(2, device=device, requires_grad=True).sum().backward()
    assert seen == [(False, True)]


def test_traces_whole_and_does_not_go_stale(device):
    @torch.compile(backend="eager", fullgraph=True)
    def signed(x):
        return x + 1 if compiled_autograd_enabled() else x - 1

    x = torch.zeros((), device=device)
    before = signed(x)
    with enabled():
        inside = signed(x)
    assert [before, inside, signed(x)] == [-1, 1, -1]


def test_does_not_import_dynamo():
    script = "import sys, compat; print(compat.compiled_autograd_enabled(), 'torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_compiled_autograd_by_config_runs_with_every_patch_on(device):
    compat.apply_all(strict=True)
    x = torch.ones(2, device=device, requires_grad=True)
    loss = x.square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
    assert x.grad.tolist() == [2, 2]
