import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import Partitioned, error_against_eager, gradients, relative_error
from support.decoders import Shape, build
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import compat
from compat._graph import ops
from compat.long_context import plans
from compat.long_context._analysis.facts import Facts
from compat.long_context._analysis.sequence import find_sequence
from compat.long_context._save import policy
from compat.long_context._save.verdict import Verdict

aten = torch.ops.aten
calls = itertools.count(1)


@torch.library.custom_op("compat_tests::scale_by_call_count", mutates_args=())
def scale_by_call_count(x: torch.Tensor) -> torch.Tensor:
    return x * next(calls)


scale_by_call_count.register_fake(torch.empty_like)


@torch.library.custom_op("compat_tests::my_attention", mutates_args=())
def my_attention(q: torch.Tensor) -> torch.Tensor:
    return q.clone()


my_attention.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def patched(any_plan_gains):
    compat.apply("min_cut", strict=True, min_sequence=16)


@pytest.fixture
def weight(device):
    return (torch.randn(4, 4, device=device) / 2).requires_grad_()


def same_as_stock(function, *inputs):
    codes = []
    for _ in ("patched", "stock"):
        compiled = Partitioned(function)
        compiled(*inputs)
        codes.append((compiled.forward.code, compiled.backward.code))
        compat.revert_all()
    return codes[0] == codes[1]


STEPS = {
    "matmul": lambda x, w: x @ w,
    "residual": lambda x, w: x + (x @ w).tanh() @ w,
    "dropout": lambda x, w: F.dropout(x, 0.5),
    "noise": lambda x, w: x * torch.randn_like(x),
    "bernoulli": lambda x, w: x * torch.bernoulli(x.detach().sigmoid()),
    "norm": lambda x, w: F.layer_norm(x, (4,), w[0]),
    "center": lambda x, w: x - x.mean(1, keepdim=True),
    "softmax": lambda x, w: x.softmax(1),
    "shift": lambda x, w: F.pad(x[:, 1:], (0, 0, 0, 1)),
    "swap": lambda x, w: torch.cat([x[:, 8:], x[:, :8]], 1),
    "fold": lambda x, w: (x.reshape(2, 8, 8).flip(-1) @ w.repeat(2, 2)).reshape(x.shape),
    "mix": lambda x, w: x @ (x.mT @ x).tanh(),
    "convolution": lambda x, w: F.conv1d(x.mT, w[..., None]).mT,
    "attention": lambda x, w: F.scaled_dot_product_attention(*[(x @ w)[:, None]] * 3)[:, 0],
    "in place": lambda x, w: (x @ w).mul_(2).relu_(),
}


@settings(max_examples=12)
@given(st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=7), st.sampled_from([None, 5]))
def test_random_graphs_get_eagers_gradients(device, names, chunk_tokens):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=chunk_tokens)
    torch.manual_seed(0)
    inputs = [
        torch.randn(size, device=device, dtype=torch.double, requires_grad=True)
        for size in [(2, 16, 4), (4, 4)]
    ]

    def function(x, w):
        x = x @ w
        for name in names:
            x = STEPS[name](x, w)
        return (x @ w).sin().sum()

    got, want = (gradients(f, inputs, inputs) for f in (Partitioned(function, decompose=False), function))
    assert plans()[-1].strategy == "recompute"
    assert relative_error(got, want) <= 1e-5


@pytest.mark.parametrize("shape", [Shape(layers=3), Shape(layers=3, parallel=True, layer_norm=True)])
def test_saves_attention_and_the_residual_stream_once_per_block(shape, device):
    model, inputs = build(shape, device)
    compiled = Partitioned(model)
    assert error_against_eager(compiled, model, inputs) <= 1e-5
    stream = shape.sequence * shape.hidden * 4
    # Beside attention's results, and the clones of biases.
    sizes = [size for op, size in plans()[-1].saved.items() if "attention" not in op and op != "clone"]
    sizes.remove(shape.sequence * shape.vocabulary * 4)  # the logits, which the backward needs at once
    assert sum(size // stream for size in sizes) == shape.layers + 1
    assert compiled.count("attention") == 0


def test_a_copy_of_attentions_result_is_not_saved_beside_it(device):
    weight = torch.randn(16, 16, device=device, requires_grad=True)

    def block(x):
        heads = (x @ weight).unflatten(-1, (2, 8)).transpose(1, 2).contiguous()
        mixed = F.scaled_dot_product_attention(heads, heads, heads)
        return (mixed.transpose(1, 2).contiguous().flatten(2) @ weight).sum()

    Partitioned(block)(torch.randn(1, 16, 16, device=device))
    assert ["attention" in op for op in plans()[-1].saved] == [True]


def test_a_plain_stack_keeps_some_layers(weight, device):
    def stack(x):
        for _ in range(9):
            x = (x @ weight).tanh()
        return x.sum()

    Partitioned(stack)(torch.randn(1, 16, 4, device=device))
    assert 2 <= sum(plans()[-1].saved.values()) / (16 * 4 * 4) <= 3


@pytest.mark.parametrize("aggressive", [False, True])
def test_what_is_not_known_to_be_pure_runs_once(weight, device, aggressive):
    def function(x):
        x = F.conv1d((x @ weight).mT, weight[..., None]).tanh()
        x = F.interpolate(x[None], scale_factor=2.0, mode="bilinear").sin()
        return (F.dropout(x, 0.5).cos() * scale_by_call_count(x.detach())).sum()

    compiled, before = Partitioned(function, decompose=False), next(calls)
    with torch._functorch.config.patch(aggressive_recomputation=aggressive):
        compiled(torch.randn(1, 16, 4, device=device)).backward()
    assert plans()[-1].strategy == "recompute"
    assert next(calls) == before + 2
    assert [compiled.count(name) for name in ("convolution", "upsample", "dropout")] == [0, 0, 0]


def test_a_model_that_starts_with_a_convolution_is_planned(weight, device):
    def function(signal):
        return (F.conv1d(signal, weight[..., None]).mT.tanh() @ weight).tanh().sum()

    signal = torch.randn(1, 4, 16, device=device)
    got, want = (gradients(call, [signal], [weight]) for call in (Partitioned(function), function))
    assert plans()[-1].strategy == "recompute"
    assert relative_error(got, want) <= 1e-5


def test_a_buffer_that_the_forward_overwrites_is_not_read_again(weight, device):
    def function(x, offset):
        loss = ((x @ weight + offset[None]).sin() @ weight).sin().sum()
        offset.add_(1)
        return loss

    x = torch.randn(1, 16, 4, device=device)
    got, want = (
        gradients(f, (x, torch.ones(4, device=device)), [weight]) for f in (Partitioned(function), function)
    )
    assert relative_error(got, want) <= 1e-5


@pytest.mark.parametrize("chunk_tokens", [None, 4])
@pytest.mark.parametrize("rows", [1, 16, 400], ids=["copied", "as large as its reader", "reader saved"])
def test_inputs_that_autograd_does_not_save_may_change_before_the_backward(
    weight, device, rows, chunk_tokens
):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=chunk_tokens)

    def function(x, offset):
        return ((F.layer_norm(x * 2, (4,)) @ weight + offset[:16]).tanh() @ weight).square().sum()

    results = []
    for run in (Partitioned(function), function):
        torch.manual_seed(0)
        x, offset = torch.randn(1, 16, 4, device=device), torch.randn(rows, 4, device=device)
        loss = run(x, offset)
        offset.data.add_(1)
        x.add_(1)
        results.append(torch.autograd.grad(loss, weight))
    assert (plans()[-1].strategy, plans()[-1].chunk_tokens) == ("recompute", chunk_tokens)
    torch.testing.assert_close(*results)


def test_under_autocast_no_copy_of_a_weight_is_saved(device):
    model, inputs = build(Shape(sequence=16, hidden=64, layers=1), device)
    with torch.autocast(device.type, torch.bfloat16):
        Partitioned(model)(*inputs)
    saved = dict(plans()[-1].saved)
    if compat.torch_matches("<2.8"):  # its cut charges for keeping a weight, and so prefers the smaller cast
        saved.pop("convert_element_type", None)
    assert sum(saved.values()) < model.blocks[0].qkv.weight.numel() * 2


def verdicts_on_attention(forward, share=1):
    verdicts = policy.decide(
        Facts(forward, [], find_sequence(forward)), policy.Recipe(layers=1, attention=share)
    )
    return [verdicts[node] for node in forward if ops.is_attention(node)]


ATTENTION = {
    "cpu": lambda q, p: aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, p),
    "flash": lambda q, p: aten._scaled_dot_product_flash_attention(q, q, q, p),
    "efficient": lambda q, p: aten._scaled_dot_product_efficient_attention(q, q, q, None, True, p),
    "cudnn": lambda q, p: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True, p),
    "sequence first": lambda q, p: aten._flash_attention_forward(
        *[q.transpose(1, 2)] * 3, None, None, 32, 32, p, False, False
    ),
}


@pytest.mark.parametrize("kernel", ATTENTION)
@pytest.mark.parametrize(
    ("share", "dropout", "verdict"),
    [(0, 0.0, Verdict.SAVE), (1, 0.0, Verdict.RECOMPUTE), (1, 0.1, Verdict.SAVE)],
)
def test_each_attention_kernel(kernel, share, dropout, verdict):
    query = torch.empty(64, 2, 32, 128, device="meta", dtype=torch.half)
    forward = list(make_fx(lambda q: ATTENTION[kernel](q.sin(), dropout)[0])(query).graph.nodes)
    assert verdicts_on_attention(forward, share) == [verdict]
    assert find_sequence(forward).length == 32


@pytest.mark.parametrize("layout", [(2, 32, 4, 64), (32, 2, 4, 64), (2, 4, 32, 64)])
def test_custom_attention_in_any_layout_is_saved(layout):
    forward = list(make_fx(lambda q: my_attention(q))(torch.empty(layout)).graph.nodes)
    assert find_sequence(forward).length == 32
    assert verdicts_on_attention(forward) == [Verdict.SAVE]


def test_flex_attention_is_saved():
    from torch.nn.attention.flex_attention import flex_attention

    captured = []

    def keep_graph(module, inputs):
        captured.extend(
            make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs).graph.nodes
        )
        return module

    torch.compile(lambda q: flex_attention(q, q, q), backend=keep_graph)(torch.randn(1, 2, 32, 16))
    assert verdicts_on_attention(captured) == [Verdict.SAVE]
    assert find_sequence(captured).length == 32


def test_a_wide_short_model_is_partitioned_as_in_stock(device):
    model, inputs = build(Shape(batch=16, sequence=15, hidden=32, vocabulary=32, layers=1), device)
    assert same_as_stock(model, *inputs)
    assert plans()[-1].sequence == 15


def test_features_are_not_taken_for_a_sequence(device):
    weight = torch.randn(64, 64, device=device, requires_grad=True)
    assert same_as_stock(
        lambda x: ((x @ weight).tanh() @ weight).mT.sin().sum(), torch.randn(2, 8, 64, device=device)
    )
    assert plans()[-1].sequence == 8


def test_users_memory_budget_wins(weight, device):
    with torch._functorch.config.patch(activation_memory_budget=0.9):
        assert same_as_stock(
            lambda x: STEPS["residual"](x, weight).sin().sum(), torch.randn(1, 16, 4, device=device)
        )
    assert plans()[-1].fallbacks == ("activation_memory_budget=0.9 is in force",)


@pytest.mark.parametrize("wish", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE])
def test_users_save_policy_wins(weight, device, wish):
    def save_matmuls(context, op, *args, **kwargs):
        return wish if op == aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(save_matmuls)

    def region(x):
        return (x @ weight).sin().sum()

    Partitioned(lambda x: checkpoint(region, x, use_reentrant=False, context_fn=contexts))(
        torch.randn(1, 16, 4, device=device)
    )
    assert (plans()[-1].strategy, list(plans()[-1].saved)) == ("recompute", ["mm"])


def test_users_checkpoint_region_wins(weight, device):
    compiled = Partitioned(lambda x: checkpoint(STEPS["attention"], x, weight, use_reentrant=False).sum())
    compiled(torch.randn(1, 16, 4, device=device))
    assert compiled.count("attention") == 1


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data(weight, device):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=4)

    def function(x):
        hidden = (x @ weight).tanh()[0]
        return (hidden[x[0, :, 0] > 0] @ weight).sin().sum()

    inputs = (torch.randn(1, 16, 4, device=device),)
    got, want = (gradients(f, inputs, [weight]) for f in (Partitioned(function, decompose=False), function))
    assert relative_error(got, want) <= 1e-5
    assert plans()[-1].strategy == "recompute"


def test_inductor_keeps_dropout_masks_and_its_cache_apart(device):
    identity = torch.eye(8, device=device, requires_grad=True)

    def function(x, zeros):
        return F.dropout(F.dropout(x @ identity + zeros, 0.5) @ identity, 0.5)

    misses = []
    for _ in ("patched", "stock"):
        torch.compiler.reset()
        counters.clear()
        x = torch.ones(1, 16, 8, device=device, requires_grad=True)
        zeros = torch.zeros(8, device=device)
        y = torch.compile(function)(x, zeros)
        zeros.data.fill_(torch.nan)  # Inductor must not optimize away the copy of this input
        y.sum().backward()
        assert torch.equal(x.grad, y)
        assert identity.grad.isfinite().all()
        misses.append(counters["inductor"]["fxgraph_cache_miss"])
        compat.revert_all()
    assert plans()[-1].strategy == "recompute"
    assert misses == [2, 2]
