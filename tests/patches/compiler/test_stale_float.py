import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import compat
from compat._engine.outcomes import what_mattered


@pytest.fixture(autouse=True)
def patched_with_cache_on():
    compat.apply("stale_float", strict=True)
    counters.clear()
    with torch._functorch.config.patch(enable_autograd_cache=True):
        yield


def cache_hits_after_restart(function, values):
    """Empty tensors need no kernels."""
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(function)
        for value in values:
            compiled(torch.ones(0, 2), value)
    return counters["aot_autograd"]["autograd_cache_hit"]


def test_each_value_gets_its_own_graph_also_after_a_restart():
    def stretch(x, factor):
        return F.interpolate(x * factor, scale_factor=factor + 1)

    for factors in ([2.0, 3.0, 4.0], [2.0, 5.0, 3.0]):
        torch.compiler.reset()
        compiled = torch.compile(stretch)
        lengths = [compiled(torch.ones(0, 1, 2), factor).shape[-1] for factor in factors]
        assert lengths == [2 * (factor + 1) for factor in factors]
    assert what_mattered("stale_float") or compat.torch_matches("<2.7")


def test_a_float_that_only_scales_keeps_one_cached_graph():
    def scale(x, factor):
        return x * factor if factor > 0 else x + 1

    patched = cache_hits_after_restart(scale, [0.1, 0.2, 0.3, 0.4])
    assert not what_mattered("stale_float")
    compat.revert_all()
    assert patched == cache_hits_after_restart(scale, [0.1, 0.2, 0.3, 0.4]) > 0


def smoothing(x, value):
    return value * F.cross_entropy(x, x.new_zeros(2, dtype=torch.long), label_smoothing=0.5 * value)


def clamp(x, value):
    return (x * value).clamp(max=value).sum()


def huber(x, value):
    return F.huber_loss(x * value, torch.zeros_like(x), delta=value + 0.1)


def slope(x, value):
    return (F.leaky_relu(x, value) * value).sum()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [smoothing, clamp, huber, slope])
def test_gradients_follow_a_schedule(loss, device):
    compiled, x = torch.compile(loss), torch.linspace(-2, 2, 8, device=device).view(2, 4).requires_grad_()
    for value in (0.2, 0.4, 0.6, 0.8):
        got, want = compiled(x, value), loss(x, value)
        torch.testing.assert_close([got, torch.autograd.grad(got, x)], [want, torch.autograd.grad(want, x)])
