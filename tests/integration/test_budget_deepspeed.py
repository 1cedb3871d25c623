import pytest
import torch
import torch.nn.functional as F
from torch._functorch import partitioners

import compat

pytest.importorskip("deepspeed")


def masked(x, weight):
    for _ in range(2):
        x = (x @ weight) * (torch.rand(x.shape, device=x.device) > 0.25)
    return F.dropout(x, 0.25)


def wrong_entries(device, backend):
    torch.compiler.reset()
    x = torch.ones(1, 4096, 4, device=device, requires_grad=True)
    y = torch.compile(masked, backend=backend)(x, torch.eye(4, device=device, requires_grad=True))
    y.sum().backward()
    return int((~torch.isclose(y, x.grad)).sum())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_holds_under_deepspeeds_policy(backend, device, monkeypatch):
    from deepspeed.compile.passes.long_context_checkpointing import register_long_context_checkpointing

    monkeypatch.setattr(partitioners, "solve_min_cut", partitioners.solve_min_cut)  # put back afterwards
    register_long_context_checkpointing()
    assert wrong_entries(device, backend) > 0
    compat.apply("budget_rng", strict=True)
    assert wrong_entries(device, backend) == 0
