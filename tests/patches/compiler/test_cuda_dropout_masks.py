"""Only a GPU runs these kernels. On the CPU, the probe reads what Inductor would write into them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import compat


def transposed_dropout(x):
    return F.dropout(x.transpose(1, 2), 0.5).contiguous()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_mask_does_not_repeat_and_is_recomputed_alike(device):
    compat.apply_all()
    x = torch.ones(4, 4096, 64, device=device, requires_grad=True)
    y = torch.compile(lambda x: checkpoint(transposed_dropout, x, use_reentrant=False))(x)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert torch.equal(gradient.transpose(1, 2), y)
    assert len(y.flatten(0, 1).unique(dim=0)) == 4 * 64
