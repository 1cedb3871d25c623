"""Every spelling at ties. Up to 2.13 these tests hold stock torch to the same values."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import compat

X, LOW, HIGH = [-1.0, 0.0, 0.5, 1.0, 2.0], [0.0] * 5, [1.0] * 5
INSIDE, ABOVE, BELOW = [0, 1, 1, 1, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 0]
# By spelling: the call, and the gradient of its input.
CALLS = {
    "function": (lambda x, low, high: torch.clamp(x, 0, 1), INSIDE),
    "keywords": (lambda x, low, high: x.clip(max=1), BELOW),
    "tensors": (lambda x, low, high: x.clamp(low, high), INSIDE),
    "crossed": (lambda x, low, high: x.clamp(high, low), [0] * 5),
    "in place": (lambda x, low, high: (x * 1).clamp_(0, 1), INSIDE),
    "in place with tensors": (lambda x, low, high: (x * 1).clamp_(low, high), INSIDE),
    "min": (lambda x, low, high: x.clamp_min(0), ABOVE),
    "max in place": (lambda x, low, high: (x * 1).clamp_max_(high), BELOW),
    "operator": (lambda x, low, high: torch.ops.aten.clamp_min.Tensor(x, low), ABOVE),
    "fmax": (lambda x, low, high: torch.fmax(x, low), ABOVE),
    "fmin": (lambda x, low, high: x.fmin(high), BELOW),
    "foreach": (lambda x, low, high: torch._foreach_clamp_min([x], 0)[0], ABOVE),
    "foreach lists": (lambda x, low, high: torch._foreach_clamp_max([x], [high])[0], BELOW),
    "foreach in place": (
        lambda x, low, high: (torch._foreach_clamp_max_(y := [x * 1], [1.0]), y[0])[1],
        BELOW,
    ),
}


@pytest.fixture
def operands(device):
    compat.apply_all(written_for="2.6")
    return [torch.tensor(each, device=device, requires_grad=True) for each in (X, LOW, HIGH)]


@pytest.mark.parametrize("name", CALLS)
def test_eager(name, operands):
    call, want = CALLS[name]
    result = call(*operands)
    with torch.no_grad():
        assert torch.equal(result, call(*operands))
    gradients = torch.autograd.grad(result.sum(), operands, materialize_grads=True)
    assert gradients[0].tolist() == want
    if any(each.any() for each in gradients[1:]):
        assert sum(gradients).tolist() == [1] * 5


@pytest.mark.parametrize("name", [name for name in CALLS if "foreach" not in name])
def test_forward_mode_and_transforms(name, operands):
    (call, want), (x, *bounds) = CALLS[name], [each.detach() for each in operands]
    with forward_ad.dual_level():
        dual = call(forward_ad.make_dual(x, torch.ones_like(x)), *bounds)
        # There, the forward mode of `fmax` disagrees with its own backward.
        is_faulty = name == "fmax" and compat.torch_matches("<2.14")
        assert is_faulty or forward_ad.unpack_dual(dual).tangent.tolist() == want
    by_row = torch.vmap(torch.func.grad(lambda x: call(x, *bounds).sum()))
    assert by_row(x.expand(2, 5)).tolist() == [want] * 2


def every_spelling(x, low, high):
    return sum(call(x, low, high) * 3**place for place, (call, _) in enumerate(CALLS.values())).sum()


def test_compiled_and_cached(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    operands = [torch.tensor(each, device=device, requires_grad=True) for each in (X, LOW, HIGH)]
    for written_for in (None, "2.6"):
        compat.apply_all(written_for=written_for)
        torch.compiler.reset()
        got, want = (
            torch.autograd.grad(call(*operands), operands)
            for call in (torch.compile(every_spelling, fullgraph=True), every_spelling)
        )
        torch.testing.assert_close(got, want)
    assert want[0].tolist() == [
        sum(3**n * each[i] for n, (_, each) in enumerate(CALLS.values())) for i in range(5)
    ]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["function", "in place"])
def test_compiled_forward_mode(name, backend, operands, monkeypatch):
    (call, want), (x, *bounds) = CALLS[name], [each.detach() for each in operands]

    def by_transform(x):
        return torch.func.jvp(lambda x: call(x, *bounds), (x,), (torch.ones_like(x),))[1]

    def by_duals(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones_like(x)), *bounds)).tangent

    for tangent in (by_transform, by_duals):
        torch.compiler.reset()
        monkeypatch.setattr("compat.patches.old_behaviour.clamp_ties._has_traced_forward_mode", False)
        assert torch.compile(tangent, backend=backend, fullgraph=True)(x).tolist() == want


def test_compiled_autograd_follows_each_call_and_its_bounds(operands):
    x = operands[0]
    for call, want in [
        (lambda: x.clamp(0, 1), INSIDE),
        (lambda: x.clamp(0, 2), ABOVE),
        (lambda: x.clamp(-1, 1), BELOW),
        (lambda: x.clamp_min(0.5), [0, 0, 1, 1, 1]),
        (lambda: x.clamp_max(0.5), [1, 1, 1, 0, 0]),
    ]:
        x.grad, loss = None, call().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
        assert x.grad.tolist() == want


@pytest.mark.parametrize("name", [name for name in CALLS if "foreach" not in name])
def test_no_gradient_stays_none(name, operands):
    used = operands[0].detach().requires_grad_()
    checkpoint(lambda used, _: used * 2, used, CALLS[name][0](*operands), use_reentrant=True).sum().backward()
    assert [each.grad for each in operands] == [None] * 3


def test_a_saved_result_beside_a_recomputed_input_that_is_not_rounded(operands):
    first, second = torch.randn(2, 8, 8, device=operands[0].device).bfloat16()
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.clamp.default])

    def block(x):
        return checkpoint(
            lambda x: (x * second).clamp(-50, 50) @ second, x, use_reentrant=False, context_fn=policy
        )

    torch.compile(block)(first.requires_grad_()).sum().backward()
    torch.testing.assert_close(first.grad, second.sum(1) * second, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_second_derivatives(inner, outer, operands):
    second = outer(inner(lambda x: (x * x).clamp(0, 1).square().sum()))(operands[0].detach())
    assert second.diagonal().tolist() == [12, 0, 3, 12, 0]


def test_a_subclass_sees_one_op_in_the_forward(operands):
    class Recorded(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    seen = []
    with Recorded():
        operands[0].clamp(0, 1)
    assert seen == [torch.ops.aten.clamp.default]


def test_an_integer_input_leaves_its_bound_no_gradient_at_a_tie(operands):
    low = operands[1]
    low.detach().long().clamp(low).sum().backward()
    assert not low.grad.any()


def test_other_calls_and_errors_are_as_before(operands):
    x = operands[0]
    assert torch.arange(3).clamp(1, 1).tolist() == [1] * 3
    assert x.bfloat16().clamp(x.new_zeros((), dtype=torch.float64)).dtype == torch.bfloat16
    assert (x * torch.nan).clamp(0, 1).isnan().all()
    for bad in (x.clamp, lambda: x.clamp_(0), lambda: torch._foreach_clamp_min([x], [1, 2])):
        with pytest.raises(RuntimeError):
            bad()


def test_revert(operands):
    compat.revert_all()
    operands[0].clamp(0, 1).sum().backward()
    assert operands[0].grad.tolist() == ([0, 0, 1, 0, 0] if compat.torch_matches(">=2.14") else INSIDE)


@pytest.mark.skipif(compat.torch_matches("<2.14"), reason="the patch is not needed")
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_another_kernel_in_our_place_is_reported(operands):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("fmax", torch.maximum, "AutogradCPU", allow_override=True)
        assert compat.status()["clamp_ties"].state == "displaced"
    assert compat.status()["clamp_ties"].state == "applied"
