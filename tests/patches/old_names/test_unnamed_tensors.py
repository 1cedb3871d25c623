import pytest
import torch

import compat


@pytest.fixture(autouse=True)
def patched():
    compat.apply_all()


def strips(x):
    y = (x * 2).rename(None).refine_names(None, ...)
    return y.sin() if y.names == (None, None) and not y.has_names() else y


@pytest.mark.parametrize(
    "call", [strips, torch.compile(strips, backend="aot_eager")], ids=["eager", "compiled"]
)
def test_code_that_only_strips_names(call):
    x = torch.rand(2, 3, requires_grad=True)
    call(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())


def test_rename_gives_a_view():
    x = torch.zeros(2)
    x.rename(None).add_(1)
    assert x.tolist() == [1, 1]
    assert x.rename_(None) is x
    x.names = None
    assert x.names == (None,)


@pytest.mark.skipif(compat.torch_matches("<2.13"), reason="this torch has named tensors")
def test_names_are_refused_and_the_attribute_is_free():
    x = torch.zeros(2)
    for call in (lambda: x.rename("N"), lambda: x.refine_names("N"), lambda: x.rename(N="M")):
        with pytest.raises(RuntimeError, match="has no named tensors"):
            call()
    x.names = ["cat", "dog"]
    assert x.names == ["cat", "dog"]
    assert torch.overrides._get_overridable_functions.__wrapped__()
