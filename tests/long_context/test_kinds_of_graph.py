"""Graphs other than a whole decoder, which chunks must serve too."""

import pytest
import torch
import torch.nn.functional as F
from llama import Config, Llama
from support.compiling import Partitioned, gradients, relative_error
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import compat
from compat.long_context import plans, project
from compat.long_context._chunk.op import chunk_loop
from compat.long_context._entry import backend_with
from compat.long_context._options import Options

WIDTH, VOCABULARY = 8, 56


def picked(logits, ids):
    return logits.log_softmax(-1).gather(-1, ids.unsqueeze(-1)).squeeze(-1)


def preference(logits, ids):
    chosen, rejected = picked(logits[:, :-1], ids[:, 1:]).sum(-1)[:2]
    return -F.logsigmoid(0.1 * (chosen - rejected))


LOSSES = {
    "flat": lambda head, x, ids: F.cross_entropy(head(x.flatten(0, 1)), ids.flatten()),
    "sliced": lambda head, x, ids: picked(head(x)[:, :-1], ids[:, 1:]).mean(),
    "sliced at the front": lambda head, x, ids: picked(head(x)[:, 1:], ids[:, :-1]).mean(),
    "sliced and flattened": lambda head, x, ids: F.cross_entropy(
        head(x)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    ),
    "sliced before the head": lambda head, x, ids: picked(head(x[:, :-1]), ids[:, 1:]).mean(),
    "ignored labels sliced away": lambda head, x, ids: picked(
        head(x)[:, 2:], ids.index_fill(1, torch.arange(2, device=ids.device), -100)[:, 2:]
    ).mean(),
    "preference": lambda head, x, ids: preference(head(x), ids),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_head_and_its_loss_never_hold_the_logits(device, name, dynamic):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    head = nn.Linear(WIDTH, VOCABULARY, device=device)

    def loss(x, ids):
        return LOSSES[name](head, x, ids)

    compiled = Partitioned(loss)
    for rows, tokens in [(3, 41), (2, 64)] if dynamic else [(3, 41)]:
        x = torch.randn(rows, tokens, WIDTH, device=device, requires_grad=True)
        ids = torch.randint(VOCABULARY, (rows, tokens), device=device)
        for tensor in (x, ids) if dynamic else ():
            torch._dynamo.mark_dynamic(tensor, [0, 1])
        got, want = (gradients(each, (x, ids), [x, *head.parameters()]) for each in (compiled, loss))
        assert relative_error(got, want) <= 1e-5
    assert (compiled.compilations, plans()[-1].chunk_tokens) == (1, 8)
    assert not compiled.whole_values(VOCABULARY)


def test_a_pad_of_the_tokens_with_a_symbolic_value(device):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    layer, x = nn.Linear(WIDTH, WIDTH, device=device), torch.randn(2, 33, WIDTH, device=device)

    def loss(x):
        return layer(torch.constant_pad_nd(layer(x)[:, 1:], (0, 0, 1, 0), x.shape[1])).square().mean()

    got, want = (gradients(each, [x], layer.parameters()) for each in (Partitioned(loss, dynamic=True), loss))
    assert relative_error(got, want) <= 1e-5


def test_flat_rows_are_tokens_only_when_an_option_says_so(device):
    model = nn.Sequential(nn.Linear(WIDTH, VOCABULARY), nn.GELU(), nn.Linear(VOCABULARY, WIDTH)).to(device)
    x = torch.randn(64, WIDTH, device=device)
    compat.apply("min_cut", min_sequence=32)
    Partitioned(model)(x)
    assert (plans()[-1].sequence, plans()[-1].strategy) == (0, "stock")
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    compiled = Partitioned(model)
    got, want = (torch.autograd.grad(each(x).sin().sum(), model.parameters()) for each in (compiled, model))
    torch.testing.assert_close(got, want)
    assert not compiled.whole_values(VOCABULARY)


@pytest.mark.parametrize("chunk_tokens", [None, 8])
def test_a_dropout_mask_is_saved_as_a_bit_an_entry(any_plan_gains, device, chunk_tokens):
    up, down = nn.Linear(WIDTH, 64, device=device), nn.Linear(64, WIDTH, device=device)

    def loss(x):
        wide = up(x)
        # As Inductor decomposes it.
        return down(wide * (torch.rand(wide.shape, device=device) > 0.1) / 0.9).square().mean()

    compat.apply("min_cut", min_sequence=32, chunk_tokens=chunk_tokens)
    inputs, parameters = [torch.randn(2, 40, WIDTH, device=device)], [*up.parameters(), *down.parameters()]
    compiled = Partitioned(loss)
    assert relative_error(*(gradients(each, inputs, parameters) for each in (compiled, loss))) <= 1e-5
    received = [node.meta["val"] for node in compiled.backward.graph.find_nodes(op="placeholder")]
    assert [value.shape for value in received if value.dtype in (torch.bool, torch.uint8)] == [(2, 40, 8)]
    assert not [value for value in received if value.numel() == 2 * 40 * 64]


class PaddedProduct(torch.autograd.Function):
    """As Inductor's `pad_mm` leaves a matmul whose sizes are not multiples of 8."""

    @staticmethod
    def product(left, right):
        (rows, inner), columns = left.shape, right.shape[1]
        left, right = (
            F.pad(left, (0, -inner % 8, 0, -rows % 8)),
            F.pad(right, (0, -columns % 8, 0, -inner % 8)),
        )
        return (left @ right)[:rows, :columns]

    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        return PaddedProduct.product(left, right)

    @staticmethod
    def backward(ctx, grad):
        left, right = ctx.saved_tensors
        return PaddedProduct.product(grad, right.T), PaddedProduct.product(left.T, grad)


@pytest.mark.parametrize("tokens", [40, 41])
def test_padded_matmuls_are_chunked(device, tokens):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    weight = torch.randn(7, 53, device=device, requires_grad=True)
    x = torch.randn(tokens, 7, device=device, requires_grad=True)
    ids = torch.randint(53, (tokens,), device=device)
    compiled = Partitioned(lambda x: F.cross_entropy(PaddedProduct.apply(x, weight), ids))
    got, want = (
        gradients(each, [x], [x, weight]) for each in (compiled, lambda x: F.cross_entropy(x @ weight, ids))
    )
    assert relative_error(got, want) <= 1e-5
    assert not compiled.whole_values(53, tokens) + compiled.whole_values(56, tokens)


def test_automatic_chunks_are_as_large_as_the_peak_allows(device):
    def plan_with(chunk_tokens, vocabulary):
        with FakeTensorMode(), device:
            model = Llama(Config(layers=1, vocabulary=vocabulary, sequence=2**18))
            inputs = [torch.zeros(1, 2**18, dtype=torch.long) for _ in "il"]
        return project(model, inputs, chunk_tokens=chunk_tokens)

    narrow, wide = plan_with("auto", 2**11), plan_with("auto", 2**15)
    assert narrow.chunk_tokens > wide.chunk_tokens > 128
    assert wide.predicted_peak <= 1.02 * plan_with(128, 2**15).predicted_peak
    assert wide.predicted_peak < plan_with(2 * wide.chunk_tokens, 2**15).predicted_peak


@pytest.mark.parametrize("applied", [False, True])
def test_options_can_belong_to_one_compiled_model(device, applied):
    if applied:
        compat.apply("min_cut", min_sequence=32, chunk_tokens=4)
    head, x = nn.Linear(WIDTH, VOCABULARY, device=device), torch.randn(1, 40, WIDTH, device=device)
    stock, known = torch._dynamo.lookup_backend("aot_eager"), len(plans())
    for backend in (backend_with(Options(min_sequence=32, chunk_tokens=16), stock), stock):
        torch.compile(lambda x: head(x).logsumexp(-1).mean(), backend=backend)(x).backward()
    assert [plan.chunk_tokens for plan in plans()[known:]] == [16, 4][: 1 + applied]


def test_between_two_loops_one_value_is_carried_and_its_casts_are_made_again(device):
    up, down = (torch.randn(24, 24, device=device, requires_grad=True) for _ in "ud")
    x, order = torch.randn(1, 32, 24, device=device), torch.randperm(32, device=device)

    def loss(x):
        wide = (x @ up).double()
        shuffled = (wide.sin() * wide).float()[:, order]  # parts the two loops
        return (shuffled @ down).square().sum()

    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    compiled = Partitioned(loss)
    assert relative_error(*(gradients(each, [x], [up, down]) for each in (compiled, loss))) <= 1e-5
    assert torch.float64 not in [
        value.dtype
        for loop in compiled.backward.graph.find_nodes(op="call_function", target=chunk_loop())
        for value in loop.meta["val"]
    ]
