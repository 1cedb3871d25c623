"""The caller changes a result of the graph, which autograd did not save, before the backward."""

import pytest
import torch
import torch.nn.functional as F
from support.compiling import Partitioned

import compat
from compat.long_context import plans

WRITES = {"in place": lambda result: result.add_(1), "through data": lambda result: result.data.add_(1)}
VIEWS = {"itself": lambda h: h, "transposed": lambda h: h.mT, "sliced": lambda h: h[..., 2:, :]}


def gradient_after(write, run, device, returned):
    torch.manual_seed(0)
    trained, frozen, head = (torch.randn(8, width, device=device) * 0.3 for width in (24, 24, 32))

    def block(h, weight):
        return h + F.scaled_dot_product_attention(*(h @ weight).chunk(3, -1), is_causal=True)

    def model(x):
        hidden = block(x, trained)
        logits = block(hidden, frozen) @ head
        return returned(hidden, logits), logits.log_softmax(-1)[..., 0].mean()

    trained.requires_grad_()
    result, loss = run(model)(torch.randn(1, 1, 16, 8, device=device))
    before = result.detach().clone()
    write(result)
    return before, torch.autograd.grad(loss, trained)


def check(write, run, device, returned):
    got, want = (gradient_after(write, wrap, device, returned) for wrap in (run, lambda model: model))
    assert plans()[-1].strategy == "recompute"
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("write", "view", "chunk_tokens"),
    [
        ("in place", "itself", None),
        ("through data", "itself", 4),
        ("through data", "transposed", None),
        ("through data", "sliced", None),
    ],
)
def test_a_hidden_state(any_plan_gains, device, write, view, chunk_tokens):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=chunk_tokens)
    check(WRITES[write], Partitioned, device, lambda hidden, logits: VIEWS[view](hidden))


@pytest.mark.parametrize("run", [Partitioned, pytest.param(torch.compile, marks=pytest.mark.integration)])
def test_logits(any_plan_gains, device, run):
    compat.apply("min_cut", min_sequence=16)
    check(WRITES["through data"], run, device, lambda hidden, logits: logits)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_result_whose_size_depends_on_data(any_plan_gains, device):
    compat.apply("min_cut", min_sequence=16)
    weight, x = torch.randn(8, 8, device=device, requires_grad=True), torch.randn(2, 16, 8, device=device)

    def model(x):
        picked = (x @ weight).tanh()[:, x[0, :, 0] > 0] * 2
        return picked, (picked + 1).sin().sum()

    gradients = []
    for run in (Partitioned(model, decompose=False), model):
        picked, loss = run(x)
        picked.data.add_(1)
        gradients.append(torch.autograd.grad(loss, weight))
    assert plans()[-1].strategy == "recompute"
    torch.testing.assert_close(*gradients)
