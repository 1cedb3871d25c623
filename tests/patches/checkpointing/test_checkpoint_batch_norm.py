"""Stateful layers under each kind of checkpoint, against the same calls with none."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import compat

pytestmark = pytest.mark.filterwarnings("ignore")


class NormAndActivation(nn.BatchNorm1d):
    """As timm's, it does not call the forward of torch's layer."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        statistics = (self.running_mean, self.running_var)
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, True).relu()


def unconverged():
    """The constructor iterates until further steps hardly matter."""
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    nn.init.normal_(layer.parametrizations.weight.original)
    return layer


LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "cumulative": lambda: nn.BatchNorm1d(4, momentum=None),
    "lazy": nn.LazyBatchNorm1d,
    "subclass": lambda: NormAndActivation(4),
    "instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "spectral hook": lambda: nn.utils.spectral_norm(nn.Linear(6, 6)),
    "spectral parametrization": unconverged,
    "fake quantization": quantization.FakeQuantize,
    "by channel": lambda: quantization.default_per_channel_weight_fake_quant(ch_axis=1),
    "fused": quantization.FusedMovingAvgObsFakeQuantize,
}
plain = functools.partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "plain": plain,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nested": lambda block, x: plain(plain, block, x),
    "selective": functools.partial(
        plain, context_fn=lambda: create_selective_checkpoint_contexts([torch.ops.aten.clone.default])
    ),
}


def called(block, x):
    return block(x)


def train(kind, call, device, prepare=lambda block: block):
    """One layer serves twice in each of two checkpoints, and once outside them."""
    torch.manual_seed(0)
    layer, seen = LAYERS[kind]().to(device), []
    block = prepare(nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh()))
    for step in range(2):
        x = (torch.randn(3, 4, 6, device=device) * (step + 1)).requires_grad_()
        (call(block, x) * call(block, 2 * x) + layer(x)).square().sum().backward()
        seen += copy.deepcopy([x.grad, *(p.grad for p in layer.parameters()), *layer.buffers()])
    return seen


def is_close(got, want):
    pairs = zip(got, want, strict=True)
    return all(torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4) for ours, theirs in pairs)


# The selective policy saves each `clone`, and so would save ours if it saw them.
@pytest.mark.parametrize(
    ("kind", "layer"), [*itertools.product(list(CHECKPOINTS)[:3], LAYERS), ("selective", "batch norm")]
)
def test_state_and_gradients_are_those_without_a_checkpoint(kind, layer, device):
    want = train(layer, called, device)
    assert not is_close(train(layer, CHECKPOINTS[kind], device), want)
    compat.apply("checkpoint_batch_norm", strict=True)
    assert is_close(train(layer, CHECKPOINTS[kind], device), want)
    assert compat.status()["checkpoint_batch_norm"].mattered


@pytest.mark.parametrize("layer", ["batch norm", "spectral parametrization"])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_compiled(where, layer, device):
    compat.apply_all()
    compiled = functools.partial(torch.compile, backend="aot_eager")
    if where == "inside":
        got = train(layer, plain, device, compiled)
    else:
        got = train(layer, compiled(lambda block, x: plain(block, x)), device)
    assert is_close(got, train(layer, called, device))


def test_a_layer_trains_between_the_two_passes_of_its_evaluation(device):
    def gradient(call):
        block, x = nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()).to(device), torch.eye(2, device=device)
        result = call(block.eval(), x)
        block.train()(x * 9)
        result.sum().backward(inputs=[block.eval()[0].bias])
        return [block[0].bias.grad, block[0].running_mean]

    assert not is_close(gradient(plain), gradient(called))
    compat.apply("checkpoint_batch_norm", strict=True)
    assert is_close(gradient(plain), gradient(called))


def test_other_state_is_left_alone():
    compat.apply("checkpoint_batch_norm", strict=True)
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("calls", torch.zeros(()))
    layer.register_forward_pre_hook(lambda module, _: module.calls.add_(1).sum() and None)
    plain(layer, torch.rand(3, 2)).sum().backward()
    assert (layer.calls, layer.num_batches_tracked) == (2, 1)


def test_a_job_that_leaves_the_update_to_the_second_pass():
    compat.apply("checkpoint_batch_norm", strict=True)
    layer = nn.BatchNorm1d(2)
    layer.register_forward_pre_hook(lambda m, _: setattr(m, "track_running_stats", torch.is_grad_enabled()))
    CHECKPOINTS["reentrant"](layer, torch.ones(3, 2, requires_grad=True)).sum().backward()
    assert layer.num_batches_tracked == 1
    assert layer.running_mean.tolist() == pytest.approx([0.1, 0.1])


def test_tracers_see_the_layer_as_before():
    def graphs():
        model, x, seen = nn.Sequential(nn.BatchNorm1d(2)), torch.rand(3, 2), []
        torch.compiler.reset()
        torch.compile(model, backend=lambda graph, _: seen.append(graph.code) or graph, fullgraph=True)(x)
        scripted = torch.jit.script(model).code if compat.torch_matches("<2.16") else ""
        return (
            seen,
            torch.fx.symbolic_trace(model).code,
            str(torch.export.export(model, (x,)).graph),
            scripted,
        )

    want = graphs()
    compat.apply("checkpoint_batch_norm", strict=True)
    assert graphs() == want
