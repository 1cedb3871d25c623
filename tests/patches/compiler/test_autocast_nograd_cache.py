import pytest
import torch


@pytest.mark.parametrize("clears", [True, False], ids=["clear_autocast_cache", "cache_enabled=False"])
def test_the_workarounds_work(clears, device):
    layer = torch.nn.Linear(2, 1, bias=False, device=device)
    x = torch.ones(1, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=clears):
        with torch.no_grad():
            layer(x)
        if clears:
            torch.clear_autocast_cache()
        y = layer(x)
    y.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]
