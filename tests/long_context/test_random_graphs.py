"""Random stacks of ops, of which many mix tokens, in chunks and at several lengths, against eager."""

import os

import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.compiling import Partitioned, gradients, relative_error

import compat
from compat.long_context import plans

WIDTH = 4


def pooled(x):
    return F.avg_pool1d(x.mT, 3, stride=1, padding=1).mT


def attended(x):
    return F.scaled_dot_product_attention(*[x.unflatten(-1, (2, -1)).transpose(1, 2)] * 3, is_causal=True)


# From [batch, tokens, width] and a square weight to the same, perhaps with fewer tokens.
STEPS = {
    "linear": lambda x, w: x @ w,
    "gated": lambda x, w: F.silu(x @ w) * (x @ w.T),
    "residual": lambda x, w: x + F.linear(x.tanh(), w, w[0]),
    "norm": lambda x, w: F.layer_norm(x, (WIDTH,), w[0], w[1]),
    "flat": lambda x, w: (x.reshape(-1, WIDTH) @ w).view(x.shape),
    "tokens first": lambda x, w: (x.transpose(0, 1) @ w).sin().transpose(0, 1),
    "halves": lambda x, w: torch.cat((x @ w).chunk(2, -1)[::-1], -1),
    "log of a softmax": lambda x, w: (x @ w).log_softmax(-1),
    "positions": lambda x, w: x + (torch.arange(x.shape[1], device=x.device)[:, None] * w[0]).sin(),
    "attention": lambda x, w: x + attended(x @ w).transpose(1, 2).flatten(2),
    "dropout": lambda x, w: F.dropout(torch.cat([x @ w, x], -1), 0.25)[..., :WIDTH],
    "drop the last": lambda x, w: x[:, :-1],
    "drop the first": lambda x, w: x[:, 1:],
    "append": lambda x, w: F.pad(x, (0, 0, 0, 1), value=0.5),
    "shift by padding": lambda x, w: x + F.pad(x[:, :-1] @ w, (0, 0, 1, 0)),
    "shift by cropping": lambda x, w: x * F.pad(x, (0, 0, 1, -1)),
    "shift by cat": lambda x, w: x + torch.cat([x[:, 1:], x[:, :1]], 1),
    "difference": lambda x, w: x[:, 1:] - x[:, :-1],
    "overwrite": lambda x, w: torch.slice_scatter(x, x[:, 1:] @ w, 1, 1),
    # Infinite where a loop would fill the tokens that the slice lacks with zeros.
    "reciprocal of a slice": lambda x, w: x[:, 1:].exp().reciprocal().log() @ w,
    "roll": lambda x, w: x + x.roll(1, 1),
    "flip": lambda x, w: x + x.flip(1),
    "cumulative sum": lambda x, w: x.cumsum(1) / 8,
    "pooling": lambda x, w: pooled(x),
    "mean of the tokens": lambda x, w: x - x.mean(1, keepdim=True),
    "mean of the batch": lambda x, w: x + x.mean(0),
    "softmax over the tokens": lambda x, w: x * x.softmax(1),
    "first token": lambda x, w: x + x[:, :1] @ w,
    "linear attention": lambda x, w: x @ (x.mT @ x.tanh()) / 16,
}
ENDS = {
    "mean": lambda x, labels: x.square().mean(),
    "cross-entropy": lambda x, labels: F.cross_entropy(x.flatten(0, 1), labels[:, : x.shape[1]].flatten()),
    "last token": lambda x, labels: x[:, -1].sin().sum(),
    "by sequence": lambda x, labels: x.sum((1, 2)).div(16).sin().sum(),
}
stacks = st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5)


@settings(max_examples=int(os.environ.get("RANDOM_GRAPHS", "10")))
@given(stacks, st.sampled_from(list(ENDS)), st.sampled_from([3, 8, "auto"]), st.booleans(), st.booleans())
@example(["shift by padding", "cumulative sum", "pooling", "drop the last"], "cross-entropy", 3, True, True)
@example(["drop the first", "reciprocal of a slice", "append", "overwrite"], "mean", 8, True, False)
def test_random_graphs_get_eagers_gradients(device, steps, end, chunk_tokens, dynamic, decompose):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=chunk_tokens)
    torch.manual_seed(0)
    weights = [
        torch.nn.Parameter(torch.randn(WIDTH, WIDTH, device=device, dtype=torch.float64) / 2) for _ in "ab"
    ]

    def loss(x, labels):
        x = x @ weights[0]
        for name in steps:
            x = STEPS[name](x, weights[1])
        return ENDS[end](x @ weights[1], labels)

    compiled, known = Partitioned(loss, decompose=decompose), len(plans())
    for batch, tokens in [(2, 49), (3, 64), (5, 41)] if dynamic else [(2, 49)]:
        x = torch.randn(batch, tokens, WIDTH, device=device, dtype=torch.float64)
        labels = torch.randint(WIDTH, (batch, tokens + 8), device=device)
        for tensor in (x, labels) if dynamic else ():
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        got, want = (gradients(function, (x, labels), weights) for function in (compiled, loss))
        assert relative_error(got, want) <= 1e-6
    assert all(plan.chunk_tokens for plan in plans()[known:]), plans()[-1]
