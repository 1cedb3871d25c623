import pytest
import torch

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
