import math

import pytest
import torch
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx

import compat
from compat._engine.outcomes import what_mattered

NAME = "attention_rewrite"
pytestmark = pytest.mark.skipif(
    compat.torch_matches(">=2.15"), reason="the probe covers the one fault that is left"
)


def rewritten(function, **options):
    """With Inductor's patterns, but without the time that its kernels take to build."""

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=lambda graph, inputs, **_: boxed_nop(graph, inputs))

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.fixture(autouse=True)
def no_cache():
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def plain(divisor=4.0, dim=-1):
    return lambda q, k, v, mask: (q @ k.transpose(-2, -1) / divisor).softmax(dim) @ v


def added_mask(divisor=4.0, alpha=1):
    def attend(q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / (divisor or math.sqrt(q.size(-1)))
        return (scores + mask if alpha == 1 else scores.add(mask, alpha=alpha)).softmax(-1) @ v

    return attend


def heads_second(order=(0, 2, 1, 3)):
    def attend(q, k, v, mask):
        q, k, v = q.permute(order), k.permute(order), v.permute(order)
        return (q @ k.transpose(-2, -1) / 3.0).softmax(-1) @ v

    return attend


def filled_mask(fill=-math.inf, hidden=0, shape=(4, 1, 1, 4)):
    def attend(q, k, v, mask):
        q, k, v = q.permute(0, 2, 1, 3), k.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3)
        scores = q @ k.transpose(-2, -1) / 4.0
        is_hidden = (mask == hidden).view(shape).expand_as(scores)
        return scores.masked_fill(is_hidden, torch.full((), fill)).softmax(-1) @ v

    return attend


def merged_heads(dim=-1, scores_shape=(4, 4, 4, 4), mask_shape=(4, 4)):
    def attend(q, k, v, mask):
        scores = q.view(16, -1, 16).bmm(k.reshape(16, -1, 16).transpose(1, 2))
        scores = (scores.view(scores_shape) + mask.view(mask_shape)).view(16, 4, 4)
        return scores.softmax(dim).bmm(v.reshape(16, -1, 16)).view(4, 4, 4, 16)

    return attend


def learned_temperature(q, k, v, mask):
    return (q @ k.transpose(-2, -1) / mask[0, 0].add(6) + mask).softmax(-1) @ v


USUAL = {
    "plain": plain(16.0),
    "positive axis": plain(dim=3),
    "added mask": added_mask(),
    "heads second": heads_second(),
    "filled mask": filled_mask(),
}
UNUSUAL = {
    "softmax axis": plain(dim=-2),
    "scale": added_mask(16.0),
    "tensor scale": learned_temperature,
    "weighted mask": added_mask(alpha=3),
    "order": heads_second((2, 0, 1, 3)),
    "fill": filled_mask(fill=-1.0),
    "inverted mask": filled_mask(hidden=1),
    "mask of queries": filled_mask(shape=(4, 1, 4, 1), fill=-1e9),
    "softmax axis of merged heads": merged_heads(dim=-2),
    "mask of merged heads": merged_heads(scores_shape=(4, 16, 4), mask_shape=(4, 1, 4)),
}


def run(function):
    """Equal sizes let any order of dimensions match."""
    torch.manual_seed(0)
    inputs = [torch.randn(4, 4, 4, 16, requires_grad=True) for _ in range(3)]
    with torch.no_grad():  # some patterns match only here
        inferred = function(*inputs, 1 - torch.eye(4))
    result = function(*inputs, 1 - torch.eye(4))
    return inferred, result, torch.autograd.grad(result.square().sum(), inputs)


def fusions(function, **options):
    counters.clear()
    torch.testing.assert_close(run(rewritten(function, **options)), run(function), atol=1e-4, rtol=1e-4)
    return counters["inductor"]["fuse_attention"]


@pytest.mark.parametrize("kind", UNUSUAL)
def test_equals_eager(kind):
    compat.apply(NAME, strict=True)
    fusions(UNUSUAL[kind])


@pytest.mark.parametrize("kind", USUAL)
def test_usual_attention_is_still_fused(kind):
    compat.apply(NAME, strict=True)
    assert fusions(USUAL[kind]) > 0
    assert not what_mattered(NAME)


def test_a_mask_with_other_marks_than_one_is_still_fused():
    compat.apply(NAME, strict=True)
    assert fusions(lambda q, k, v, mask: filled_mask()(q, k, v, mask * torch.arange(1, 5))) > 0


def test_merged_heads_are_fused_as_in_stock():
    stock = fusions(merged_heads())
    compat.apply(NAME, strict=True)
    assert fusions(merged_heads()) == stock


@pytest.mark.slow
def test_a_symbolic_head_size_is_fused_as_in_stock():
    stock = fusions(added_mask(None), dynamic=True)
    compat.apply(NAME, strict=True)
    assert fusions(added_mask(None), dynamic=True) == stock


@pytest.mark.slow
def test_each_of_torchs_own_examples_is_fused_as_in_stock():
    from torch._inductor.fx_passes import fuse_attention, joint_graph
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode

    def fused():
        names = []
        joint_graph.lazy_init()
        with FakeTensorMode() as mode, V.set_fake_mode(mode):
            for name, example in fuse_attention._get_sfdp_patterns():
                tensors = [x if x.dim() else 2.0 for x in example["example_inputs"]]
                inputs = [*tensors, *example["scalar_workaround"].values()]
                counters.clear()
                graph = example["trace_fn"](example["search_fn"], inputs).graph
                for patterns in joint_graph.pass_patterns:
                    patterns.apply(graph)
                names += [name] * counters["inductor"]["fuse_attention"]
        return names

    stock = fused()
    compat.apply(NAME, strict=True)
    assert len(stock) > 20
    assert fused() == stock
