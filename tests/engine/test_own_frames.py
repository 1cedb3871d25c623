"""A whole step under `torch.compile`, where torch's own code runs between the graphs."""

import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.testing import CompileCounterWithBackend

import compat


def train():
    torch.manual_seed(0)
    torch.compiler.reset()
    model, counter = nn.Linear(4, 4), CompileCounterWithBackend("aot_eager")
    model.weight.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)

    @torch.compile(backend=counter)
    def step(x):
        with torch.autocast("cpu"):
            loss = model(x).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(torch.ones(4))
    return model.bias.tolist(), counter.frame_count


def test_the_same_graphs_as_stock_and_no_frame_of_ours(monkeypatch):
    stock = train()
    compat.apply_all()
    files, transform = set(), convert_frame.transform_code_object

    def noting(code, *args, **kwargs):
        files.add(code.co_filename)
        return transform(code, *args, **kwargs)

    monkeypatch.setattr(convert_frame, "transform_code_object", noting)
    assert train() == stock
    assert __file__ in files
    assert not {file for file in files if file.startswith(compat.__path__[0])}
