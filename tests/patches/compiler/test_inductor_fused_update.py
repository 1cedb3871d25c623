import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import compat

NAME = "inductor_fused_update"
pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.12"), reason="torch keeps the order")


def test_updates_from_other_entries_equal_eagers(device):
    def update(shifted, transposed, rolled, indexed, other):
        shifted[1:] = shifted[:-1] * 2
        transposed.copy_(transposed.t() + 1)
        rolled.copy_(rolled.roll(1, 0) * 2)
        indexed[torch.arange(1, 8, device=device)] = indexed[:-1] * 2
        return other.sin(), other.cos()

    compat.apply(NAME, strict=True)
    got = [torch.rand(8, 8, device=device) for _ in range(5)]
    want = [tensor.clone() for tensor in got]
    torch.compile(update, fullgraph=True)(*got)
    update(*want)
    torch.testing.assert_close(got, want)


def test_a_tensor_is_read_before_its_rows_are_normalized(device):
    def update(average, codes):
        average.mul_(0.9).add_(codes.mean(0))
        codes.div_(codes.norm(dim=1, keepdim=True))
        average.copy_(average.flip(0) * 2)

    compat.apply(NAME, strict=True)
    got = [torch.rand(8, device=device), torch.rand(8, 8, device=device)]
    want = [tensor.clone() for tensor in got]
    torch.compile(update, fullgraph=True)(*got)
    update(*want)
    torch.testing.assert_close(got, want)


@pytest.mark.slow
def test_an_optimizer_step_and_batch_norm_get_stocks_kernels(device):
    def code():
        torch.compiler.reset()
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(device)
        x = torch.rand(4, 8, device=device)
        model(x).square().sum().backward()
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.1))
        optimizer.step()
        with torch.no_grad():
            _, sources = run_and_get_code(torch.compile(lambda: (model(x), optimizer.step())))
        return [re.sub(r"# (AOT ID|kernel path).*", "", source) for source in sources]

    stock = code()
    compat.apply(NAME, strict=True)
    assert stock
    assert code() == stock
