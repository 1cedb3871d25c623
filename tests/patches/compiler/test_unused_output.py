import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import compat


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Model(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.body, self.head, self.spare, self.extra = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            extra,
        )

    def forward(self, x):
        hidden = self.body(x)
        logits = self.head(Double.apply(checkpoint(torch.tanh, hidden, use_reentrant=False)))
        return F.cross_entropy(logits, x.softmax(-1)), self.extra(self, hidden, logits)


@pytest.fixture(autouse=True)
def patched():
    compat.apply("unused_output", strict=True)


def two_steps(extra, device, backend="aot_eager", loss=lambda results: results[0]):
    model = torch.compile(Model(extra).to(device), backend=backend, fullgraph=True)
    for _ in range(2):
        loss(model(torch.rand(2, 4, device=device, requires_grad=True) * 2)).backward()
    return model


def spare_head(model, hidden, logits):
    return model.spare(hidden)


def logged_size(model, hidden, logits):
    return hidden.square().mean().sqrt()


@pytest.mark.parametrize(
    ("extra", "words"), [(spare_head, "spare.bias, spare.weight,"), (logged_size, "sqrt")]
)
def test_warns_once(extra, words, device, caplog):
    two_steps(extra, device)
    assert len(caplog.records) == 1
    assert words in caplog.text


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        (lambda model, hidden, logits: (logits, hidden.t(), hidden.mean() / 4), {}),
        (lambda *args: (spare_head(*args).detach(), logged_size(*args).detach()), {}),
        (spare_head, {"loss": lambda results: results[0] + results[1].sum()}),
        (spare_head, {"backend": "eager"}),
    ],
    ids=["harmless", "detached", "used", "no AOTAutograd"],
)
def test_is_silent(extra, options, device, caplog):
    two_steps(extra, device, **options)
    assert not caplog.records


def test_compiled_autograd_compiles_once():
    step = torch.compile(lambda x: (x.sin().sum(), x.sum().sqrt()), backend="aot_eager")
    counter = CompileCounter()
    for _ in range(2):
        loss, _ = step(torch.ones(2, requires_grad=True))
        with compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            loss.backward()
    assert counter.frame_count == 1
