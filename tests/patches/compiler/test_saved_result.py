import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compat


@pytest.fixture(autouse=True)
def patched():
    compat.apply("saved_result", strict=True)
    compat.apply("inductor_aliasing", strict=True)


def gradient(function, device, update=lambda result: result.mul_(3)):
    x = torch.full((2, 2), 0.5, device=device, requires_grad=True)
    first, *others = function(x)
    update(first)
    sum(result.sum() for result in (first, *others)).backward()
    return x.grad


def logits_and_loss(x):
    logits = x @ x
    return logits.view(1, 2, 2), (logits + 1).sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.exp().clone().view(-1),),
        lambda x: (x.exp().clone(),),
        lambda x: ((x.exp() * 1.0).t(),),
        lambda x: (x.exp()[1].clone()[:1],),
    ],
    ids=["view of a clone", "clone", "view of a product", "part"],
)
def test_a_result_that_the_code_copied_can_be_updated(function, device):
    torch.testing.assert_close(gradient(torch.compile(function), device), gradient(function, device))


@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
@pytest.mark.parametrize("function", [lambda x: (x.exp().view(-1),), logits_and_loss])
def test_autograd_sees_an_update_of_a_saved_value(function, backend, device):
    compiled = torch.compile(function, backend=backend)
    torch.testing.assert_close(gradient(compiled, device, torch.sin), gradient(function, device, torch.sin))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(compiled, device)


def test_an_update_after_the_backward_is_free(device):
    x = torch.ones(2, 2, device=device, requires_grad=True)
    logits, loss = torch.compile(logits_and_loss, backend="aot_eager")(x)
    loss.sum().backward()
    assert logits.detach().mul_(2).flatten().tolist() == [4] * 4


def with_statistic(x):
    hidden = (x @ x).view(-1, 1)
    return hidden, hidden.square().mean()


def test_a_value_that_only_an_unused_result_needs_can_be_updated(device):
    compat.apply("unused_output", strict=True)
    compiled = torch.compile(with_statistic, backend="aot_eager_decomp_partition")
    torch.testing.assert_close(
        gradient(lambda x: compiled(x)[:1], device), gradient(lambda x: with_statistic(x)[:1], device)
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(compiled, device)


def test_a_new_shape_is_no_write(device):
    compiled = torch.compile(logits_and_loss, backend="aot_eager_decomp_partition")
    got, want = (gradient(f, device, lambda logits: logits.squeeze_(0)) for f in (compiled, logits_and_loss))
    torch.testing.assert_close(got, want)


def test_a_checkpoint_recomputes_what_was_updated(device):
    compiled = torch.compile(logits_and_loss, backend="aot_eager_decomp_partition")
    got = gradient(lambda x: checkpoint(compiled, x, use_reentrant=False), device)
    torch.testing.assert_close(got, gradient(logits_and_loss, device))


def test_a_conjugate_of_a_result_is_saved_as_it_is(device):
    def spectrum(x):
        z = torch.fft.fft(x * 1j + 1)
        return z, (z @ z.sin()).abs()

    def real(function):
        return gradient(lambda x: [value.abs() for value in function(x)], device, torch.sin)

    torch.testing.assert_close(real(torch.compile(spectrum, backend="aot_eager")), real(spectrum))


def test_a_dropout_that_drops_nothing_gets_no_copy(device):
    saved, x = [], torch.ones(4, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: torch.nn.functional.dropout(x.exp(), 0.0))
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda value: saved.append(value) or value, lambda value: value
    ):
        result = compiled(x)
    assert result.data_ptr() in [value.data_ptr() for value in saved]
