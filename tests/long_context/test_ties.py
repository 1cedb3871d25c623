"""A backward that looks for the maximum among a value's entries must see the forward's very bits."""

import pytest
import torch
import torch.nn.functional as F
from support.compiling import Partitioned, gradients, relative_error

import compat
from compat.long_context import plans


def group_maxima(x):
    groups = (torch.arange(x.shape[1], device=x.device) % 3)[None, :, None].expand_as(x)
    return x.new_zeros(1, 3, x.shape[2]).scatter_reduce(1, groups, x, "amax", include_self=False)


def gap_below_the_maximum(x):
    """As in Phi-MoE's router."""
    maximum = x.detach().max(-1, keepdim=True).values
    return (maximum - x.detach()) / x.detach().abs().clamp(min=maximum)


POOLS = {
    "amax": lambda x: x.amax(1),
    "amin of a view": lambda x: x.flatten(0, 1).T.amin(1),
    "max": lambda x: x.max(),
    "median": lambda x: x.median(),
    "infinity norm": lambda x: torch.linalg.vector_norm(x, torch.inf, dim=1),
    "scatter_reduce": group_maxima,
    "top k": lambda x: x * (x >= x.topk(3).values[..., -1:]),
    "near the maximum": lambda x: x * x.masked_fill(gap_below_the_maximum(x) > 0, -torch.inf).softmax(-1),
}


@pytest.mark.parametrize("name", POOLS)
def test_gradients_hold_when_the_backwards_matmuls_round_otherwise(any_plan_gains, device, name):
    x = torch.randn(1, 32, 8, device=device)
    weights = [torch.randn(8, width, device=device, requires_grad=True) for width in (8, 16)]

    def loss(x):
        return (POOLS[name]((x @ weights[0]).sin() @ weights[1]).sum() * x[0, :8] @ weights[0]).sum()

    class RoundingOtherwise(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            result = op(*args, **kwargs or {})
            return result * (1 - 2**-20) if op is torch.ops.aten.mm.default else result

    compat.apply("min_cut", min_sequence=32)
    value = Partitioned(loss)(x)
    with RoundingOtherwise():
        got = [value.detach(), *torch.autograd.grad(value, weights)]
    assert plans()[-1].strategy == "recompute"
    assert all(each.isfinite().all() for each in got)
    assert relative_error(got, gradients(loss, [x], weights)) <= 1e-3


def test_a_threshold_on_a_softmax_is_rebuilt(any_plan_gains, device):
    x, head = torch.randn(1, 32, 8, device=device), torch.randn(8, 100, device=device, requires_grad=True)

    def entropy(x):
        chances = (x.sin() @ head).softmax(-1)
        return torch.where(chances > 0, chances * chances.log(), 0).sum()

    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    Partitioned(entropy)(x)
    assert plans()[-1].chunk_tokens == 8
    assert "gt" not in plans()[-1].saved


@pytest.mark.slow
def test_max_pooling_in_bf16_under_inductor(device):
    torch.manual_seed(0)
    shapes = [(16, 128), (128, 16)] * 3 + [(16, 32), (32, 4)]
    weights = [
        (torch.randn(each) / each[0] ** 0.5).to(device, torch.bfloat16).requires_grad_() for each in shapes
    ]

    def loss(x):
        for up, down in zip(weights[:6:2], weights[1:6:2], strict=True):
            x = x + F.gelu(F.rms_norm(x, (16,)) @ up) @ down
        return ((F.silu(x) @ weights[6]).amax(1) @ weights[7]).float().square().mean()

    compat.apply("min_cut")
    got = gradients(torch.compile(loss), [torch.randn(1, 4096, 16).to(device, torch.bfloat16)], weights)
    assert all(each.isfinite().all() for each in got)
