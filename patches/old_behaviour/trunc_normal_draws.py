"""The same seed gives other starting weights from `trunc_normal_`, and other draws after it.

Up to 2.11 it sent one uniform number for each entry through the inverse of the normal distribution. Now it
draws normal numbers, and draws again those outside the bounds. We use the old method for float32 and float64.

Its faults stay mended. Half precision, and bounds more than two deviations from the mean on one side, get
today's method. One float32 entry in 16 million used to land on the lower bound, however far away that was. It
now lands at about five deviations.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap


def _by_the_inverse(
    original: Callable[..., Tensor],
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: Any = None,
) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.float64) or not a - 2 * std <= mean <= b + 2 * std:
        return original(tensor, mean, std, a, b, generator)
    # Through the distribution function, for its rounding.
    low, high = (2 * ((1 + math.erf((bound - mean) / std / math.sqrt(2))) / 2) - 1 for bound in (a, b))
    almost_one = 1 - torch.finfo(tensor.dtype).eps / 2
    with torch.no_grad():
        tensor.uniform_(low, high, generator=generator).clamp_(-almost_one, almost_one)
        return tensor.erfinv_().mul_(std * math.sqrt(2)).add_(mean).clamp_(a, b)


def _probe() -> Tensor:
    return torch.nn.init.trunc_normal_(torch.zeros(4, 6))[0, :3]


PATCH = Patch(
    name="trunc_normal_draws",
    summary="The same seed gives other weights from trunc_normal_",
    range=">=2.12",
    upstream="https://github.com/pytorch/pytorch/pull/174997",
    change=Change("2.12", (Call(("torch.nn.init.trunc_normal_",), as_value=True),)),
    edits=(Wrap("torch.nn.init:_no_grad_trunc_normal_", _by_the_inverse),),
    probe=Probe(_probe, [-0.009, 0.6935, -1.2415]),
)
