import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import compat


class Round(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def loss(x):
    return Round.apply(x).sum()


TRANSFORMS = {
    "grad": grad(loss),
    "vjp": lambda x: vjp(loss, x)[1](x.new_ones(()))[0],
    "jacrev": jacrev(loss),
    "grad through an earlier op": grad(lambda x: loss(x + 1)),
    "vmap of grad through an earlier op": vmap(grad(lambda x: loss(x + 1))),
    "vmap of grad": vmap(grad(loss)),
    "grad of vmap": grad(lambda x: vmap(loss)(x).sum()),
    "dict of parameters": lambda x: grad(lambda parameters: loss(parameters["w"]))({"w": x})["w"],
}


@pytest.fixture(autouse=True)
def patched():
    compat.apply("function_under_func_grad", strict=True)


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_custom_backward_is_used(transform, device):
    x = torch.randn(2, 3, device=device)
    torch.testing.assert_close(compiled(transform)(x), torch.full_like(x, 2))


def test_an_ordinary_backward_through_vmap(device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    compiled(vmap(loss))(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 2))


class Power(torch.autograd.Function):
    @staticmethod
    def forward(x, exponent):
        return x**exponent

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.exponent = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.sin(ctx.saved_tensors[0] * ctx.exponent), None


def test_second_derivative_equals_eagers(device):
    second = grad(grad(lambda x: Power.apply(x, 3)))
    x = torch.tensor(0.7, device=device)
    torch.testing.assert_close(compiled(second)(x), second(x))


def test_another_function_recompiles(device):
    class Floor(Round):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 5

    gradient = compiled(lambda x, kind: grad(lambda x: kind.apply(x))(x))
    assert [gradient(torch.ones((), device=device), kind) for kind in (Round, Floor)] == [2, 5]


SETTINGS = {"slope": 3}


def slope_through_vmap(kind, device):
    x = torch.ones(1, device=device, requires_grad=True)
    compiled(vmap(lambda x: kind.apply(x)))(x).backward()
    return x.grad.item()


@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_function_that_reads_python_state_gets_a_warning(follows_advice, device, caplog):
    class Sloped(Round):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * SETTINGS["slope"]

    if follows_advice:
        torch.compiler.allow_in_graph(Sloped)
    gradient = slope_through_vmap(Sloped, device)
    assert ("ignores Sloped.backward" in caplog.text) != follows_advice
    assert gradient == (3 if follows_advice else 0)


def test_a_second_derivative_that_is_not_mended_gets_a_warning(device, caplog):
    class Sloped(Power):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] * SETTINGS["slope"], None

    compiled(grad(grad(lambda x: Sloped.apply(x, 3))))(torch.ones((), device=device))
    assert "ignores Sloped.backward" in caplog.text


def test_state_in_a_default_argument_is_not_frozen(device, caplog):
    class Sloped(Round):
        @staticmethod
        def backward(ctx, gradient, settings=SETTINGS):
            return gradient * settings["slope"]

    slope_through_vmap(Sloped, device)
    assert "ignores Sloped.backward" in caplog.text


@pytest.mark.skipif(compat.torch_matches(">=2.16"), reason="torch refuses it too")
def test_a_function_that_eager_refuses_runs_as_in_stock_with_a_warning(device, caplog):
    class NoRule(Round):
        generate_vmap_rule = False

    x = torch.tensor([[0.3, 1.6]], device=device, requires_grad=True)
    assert compiled(vmap(lambda x: NoRule.apply(x)))(x).tolist() == [[0, 2]]
    assert "ignores NoRule.backward" in caplog.text
