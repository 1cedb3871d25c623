import pytest
import torch

import compat

pytestmark = pytest.mark.skipif(not compat.torch_matches("==2.11.*"), reason="only 2.11 has the fault")

ENDINGS = {
    "in-place op": lambda y: y.add_(1),
    "two in-place ops": lambda y: y.add_(1).relu_(),
    "cast": lambda y: y.to(torch.float32),
    "device move": lambda y: y.to(y.device),
    "contiguous": lambda y: y.contiguous(),
    "idle dropout": lambda y: torch.nn.functional.dropout(y, 0.5, training=False),
    "out argument": lambda y: torch.add(y, 1, out=torch.empty_like(y)),
    "view of a view": lambda y: y.view(-1).add_(1).view(2, 2),
    "two outputs": lambda y: (y.add_(1), (y * 2).float()),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_gradient_equals_eagers(ending, backend, device):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return ending(x * 3)

        @staticmethod
        def backward(ctx, *gradients):
            return sum(gradients) * ctx.saved_tensors[0]

    def loss(x):
        outputs = Scale.apply(x)
        return torch.stack(outputs).sum() if isinstance(outputs, tuple) else outputs.sum()

    compat.apply("function_alias_zero_grad", strict=True)
    x = torch.randn(2, 2, device=device, requires_grad=True)
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))
