"""What the patches of FSDP2's backward share."""

from typing import Any

import torch


def has_gradient(parameter: Any) -> bool:
    """Whether an `FSDPParam` holds a gradient that is still to be reduced."""
    if not hasattr(parameter, "_unsharded_param"):  # it has never been gathered
        return False
    accumulated = getattr(parameter, "unsharded_accumulated_grad", None)  # gone from 2.15
    return accumulated is not None or parameter._unsharded_param.grad is not None


def give_zero_gradient(parameter: Any) -> None:
    whole = parameter._unsharded_param
    whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))
