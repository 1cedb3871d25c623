import pytest
import torch

import compat
from compat._engine.outcomes import what_mattered

NAME = "inductor_aliasing"


def neutral_arithmetic(x, y):
    return x / 1.0, x + 0, x * torch.ones_like(x), y - torch.zeros_like(y)


def views_of_a_neutral_result(x, y):
    return (x * torch.ones_like(x)).t(), (y[1:] + torch.zeros_like(y[1:]))[0]


def two_results(x, y):
    z = x.sin()
    return z, z * torch.ones_like(z), z.cos().clone(), y.cos().clone().t()


def copy_of_a_copy(x, y):
    z = y.exp()
    return x.clone().view(-1).clone(), z.clone(), z.t().clone()


def old_value(x, y):
    old = x * torch.ones_like(x)
    x.add_(1)
    return (old,)


def new_value(x, y):
    x.index_put_((torch.arange(2, device=x.device),), y[:2])
    return (x.clone(),)


def previous_weights(x, y):
    x[:] = y[:]
    y.sub_(0.5)
    return ()


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return ()


def copy_through_a_view(x, y):
    old = x.t() * torch.ones_like(x)
    x.copy_(y.t())
    y.copy_(old)
    return ()


def shift(x, y):
    x[1:] = x[:-1].clone()
    y[torch.arange(1, 3, device=y.device)] = y[:2].clone()
    return ()


def permute_rows(x, y):
    order = torch.arange(1, 4, device=x.device) % 3
    x[order] = x.clone()
    y.index_add_(0, order, y.clone())
    return ()


KINDS = [
    *(neutral_arithmetic, views_of_a_neutral_result, two_results, copy_of_a_copy, old_value, new_value),
    *(previous_weights, swap, copy_through_a_view, shift, permute_rows),
]


def after_updating_each_result(function, inputs):
    results = function(*inputs)
    with torch.no_grad():
        for number, result in enumerate(results, 1):
            result.add_(number)
    return [*results, *inputs]


def squares(count, device, **options):
    torch.manual_seed(0)
    return [torch.rand(3, 3, device=device, **options) for _ in range(count)]


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)
    if compat.torch_matches("<2.10"):  # a shift needs both there
        compat.apply("inductor_fused_update", strict=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_and_inputs_equal_eagers(dynamic, device):
    def every_kind(*inputs):
        return [result for i, kind in enumerate(KINDS) for result in kind(*inputs[2 * i : 2 * i + 2])]

    compiled = torch.compile(every_kind, fullgraph=True, dynamic=dynamic)
    got, want = (
        after_updating_each_result(f, squares(2 * len(KINDS), device)) for f in (compiled, every_kind)
    )
    torch.testing.assert_close(got, want)
    assert what_mattered(NAME)


@pytest.mark.slow
@pytest.mark.parametrize("function", KINDS[:4])
def test_in_training(function, device):
    def train(function):
        inputs = squares(2, device, requires_grad=True)
        results = function(*inputs)
        gradients = torch.autograd.grad(sum(result.square().sum() for result in results), inputs)
        return gradients, after_updating_each_result(lambda *_: results, inputs)

    torch.testing.assert_close(train(torch.compile(function, fullgraph=True)), train(function))


def test_scatters_into_a_broadcast_gradient(device):
    def scatters(a, b, c, row):
        return (
            a.slice_scatter(row[None], 0, 0, 1).sum(0)
            + b.select_scatter(row, 0, 1).sum(0)
            + c.diagonal_scatter(row).sum()
        )

    def gradients(function):
        inputs = [*squares(3, device, requires_grad=True), torch.ones(3, device=device, requires_grad=True)]
        return torch.autograd.grad(function(*inputs).square().sum(), inputs)

    torch.testing.assert_close(gradients(torch.compile(scatters, fullgraph=True)), gradients(scatters))


def test_ops_whose_removal_is_harmless_are_still_removed():
    from torch._inductor.fx_passes import joint_graph, post_grad
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x, counter):
        y = (x.clone() * torch.ones_like(x)).sin()
        y = y.slice_scatter(y[1:], 0, 1, 2**63 - 1)
        y = y.select_scatter(y[0], 0, 1)
        torch.ops.aten.copy_(counter, counter + 1)
        return (y * torch.ones_like(y)).t(), x.cos().clone(), x.t()

    def code():
        module = make_fx(function, tracing_mode="fake")(torch.ones(3, 3), torch.ones(1))
        post_grad.remove_noop_ops(module.graph)
        ones = set(module.graph.find_nodes(op="call_function", target=torch.ops.aten.ones_like.default))
        joint_graph.remove_no_ops(module, set(), ones)
        return module.recompile().src

    patched = code()
    assert not what_mattered(NAME)
    compat.revert_all()
    assert patched == code()
    assert "clone" not in patched
    assert "mul" not in patched
