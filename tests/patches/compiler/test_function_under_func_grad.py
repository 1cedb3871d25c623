import pytest
import torch
from torch.func import grad, jacrev, jvp, vjp, vmap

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


class Sloped(Round):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * SETTINGS["slope"]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_function_that_reads_python_state_follows_it(transform, device, monkeypatch):
    monkeypatch.setitem(globals(), "Round", Sloped)
    x, run = torch.randn(2, 3, device=device), compiled(transform)
    for slope in (3, 5):
        monkeypatch.setitem(SETTINGS, "slope", slope)
        torch.testing.assert_close(run(x), torch.full_like(x, slope))


def test_a_function_that_reads_a_tensor_and_saves_its_own_values(device, monkeypatch):
    monkeypatch.setitem(SETTINGS, "slope", torch.tensor(2.0, device=device))

    class Scaled(Round):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], output)

        @staticmethod
        def backward(ctx, gradient):
            x, rounded = ctx.saved_tensors
            return gradient * SETTINGS["slope"] * x.sin() * rounded

    x = torch.tensor([0.7, 1.6], device=device)
    first = grad(lambda x: Scaled.apply(x))
    for transform in (vmap(first), vmap(grad(first))):
        run = compiled(transform)
        for _ in range(2):
            torch.testing.assert_close(run(x), transform(x))
            SETTINGS["slope"].add_(1)


def test_a_function_that_eager_refuses_keeps_its_backward(device):
    class OldStyle(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.abs() < 1)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    x = torch.tensor([0.3, 1.6], device=device)
    assert compiled(grad(lambda x: OldStyle.apply(x + 0).sum()))(x).tolist() == [1, 0]


class Steep(Round):
    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 7


class SteepBySetting(Round):
    @staticmethod
    def jvp(ctx, tangent):
        return tangent * SETTINGS["slope"]


@pytest.mark.parametrize("kind", [Steep, SteepBySetting])
def test_forward_mode(kind, device):
    def slope(x):
        return jvp(lambda x: kind.apply(x), (x,), (torch.ones_like(x),))[1]

    x = torch.randn(3, device=device)
    torch.testing.assert_close(torch.compile(slope, backend="aot_eager")(x), slope(x))


class Untraceable(Round):
    @staticmethod
    def backward(ctx, gradient):
        torch._dynamo.graph_break()
        return gradient * SETTINGS["slope"]


def test_a_backward_that_dynamo_cannot_trace_runs_in_eager(device):
    run = torch.compile(grad(lambda x: Untraceable.apply(x + 1)), backend="aot_eager")
    assert run(torch.ones((), device=device)) == 3


def test_inside_vjp_it_is_right_or_raises(device):
    def pull(x):
        return vjp(lambda x: Untraceable.apply(x), x)[1](torch.ones_like(x))[0]

    try:
        assert torch.compile(pull, backend="aot_eager")(torch.ones((), device=device)) == 3
    except RuntimeError as error:
        assert "Call vjp outside the compiled function" in str(error)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, gradient):
        x, gate = ctx.saved_tensors
        return gradient * gate * (1 + x * (1 - gate))


def test_a_second_derivative_through_a_value_that_the_forward_saved(device):
    x, silu = torch.tensor(0.5, device=device), torch.nn.functional.silu
    torch.testing.assert_close(compiled(grad(grad(lambda x: Silu.apply(x))))(x), grad(grad(silu))(x))
