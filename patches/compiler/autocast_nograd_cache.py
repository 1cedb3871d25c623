"""Weights get no gradient if a `no_grad` pass used them earlier in the same autocast block.

Autocast caches each weight's cast, and one made without grad has no link back to the weight. The cache is in
C++, and Python can only clear it or switch it off. Clearing it after each `no_grad` block changes the
rounding and the memory of healthy jobs that use a weight twice. Switching it off inside `no_grad` recasts
every weight for each generated token. Neither reaches the forward of an `autograd.Function`. So there is no
edit.
"""

import torch

from compat._engine.declaration import Patch, Probe


def _probe() -> torch.Tensor | None:
    layer = torch.nn.Linear(2, 1, bias=False)
    x = torch.ones(1, 2, requires_grad=True) * 1
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            layer(x)
        y = layer(x)
    y.sum().backward()
    return layer.weight.grad


PATCH = Patch(
    name="autocast_nograd_cache",
    summary="Weights get no gradient after a no_grad pass in the same autocast block",
    range=">=2.6,<2.11",
    upstream="https://github.com/pytorch/pytorch/issues/112583",
    workaround=(
        "Call torch.clear_autocast_cache() after the no_grad pass, or pass cache_enabled=False to "
        "torch.autocast. Torch 2.11 fixes it."
    ),
    probe=Probe(_probe, [[1.0, 1.0]]),
)
