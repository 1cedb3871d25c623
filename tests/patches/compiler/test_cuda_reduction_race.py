"""Only a GPU runs this kernel. On the CPU, the probe reads what Inductor would write into one."""

import copy

import pytest
import torch
from support.tiny_models import batch, error, tiny

import compat


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_compiled_block_of_gemma_3(device):
    """Unpatched, torch 2.11 is 9 to 10% off on an H100, and by another amount in each step."""
    compat.apply("cuda_reduction_race")
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 256, "sliding_window": 300}
    model = tiny("gemma3_text", layers=1, vocab_size=20_000, **sizes).to(device, torch.bfloat16)
    exact = copy.deepcopy(model).float()
    model.model.layers[0].compile()
    inputs = {name: each.to(device) for name, each in batch("none", 512, 1).items()} | {"use_cache": False}
    for _ in range(3):
        assert error(model, exact, inputs) < 2e-2
