"""The two operators in a compiled graph. They ask the runtime, which decides when to communicate.

Functional collectives would fix the order of communication inside each rank's own graph.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from compat.zero3._directory import look_up

_library = torch.library.Library("compat_zero3", "DEF")
_library.define("gather(Tensor anchor, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")
_library.define("reduce(Tensor grad, Tensor anchor, int use) -> Tensor")
gather = torch.ops.compat_zero3.gather.default
reduce = torch.ops.compat_zero3.reduce.default

# Two uses of a weight can get the very same gradient. Unnumbered, they would be merged into one.
_uses = itertools.count()


def _gather(anchor: torch.Tensor, *_: object) -> torch.Tensor:
    weight, supplier = look_up(anchor)
    # Inductor writes into buffers that it has finished with, so it never gets DeepSpeed's own.
    return weight.param.data.clone() if weight.resident else supplier.gather(weight)


def _gather_fake(
    anchor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _reduce(grad: torch.Tensor, anchor: torch.Tensor, use: int) -> torch.Tensor:
    weight, supplier = look_up(anchor)
    supplier.reduce(weight, grad)
    return torch.zeros_like(anchor)


def _reduce_fake(grad: torch.Tensor, anchor: torch.Tensor, use: int) -> torch.Tensor:
    return torch.empty_like(anchor)


def _gather_below_autograd(anchor: torch.Tensor, *form: object) -> torch.Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        is_traced = type(anchor) is not torch.Tensor or torch._C._len_torch_dispatch_stack()
        # A compiled graph comes here for each use of each weight, so it is spared a second dispatch.
        return gather(anchor, *form) if is_traced else _gather(anchor)


class _DifferentiableGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, *form: object) -> torch.Tensor:
        ctx.anchor = anchor
        return _gather_below_autograd(anchor, *form)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return reduce(grad, ctx.anchor.detach(), next(_uses)), None, None, None


def _gather_autograd(anchor: torch.Tensor, *form: object) -> torch.Tensor:
    if torch.is_grad_enabled() and anchor.requires_grad:
        return _DifferentiableGather.apply(anchor, *form)
    return _gather_below_autograd(anchor, *form)


_library.impl("gather", _gather_autograd, "Autograd")
_library.impl("gather", _gather, "CompositeExplicitAutograd")
_library.impl("reduce", _reduce, "CompositeExplicitAutograd")
torch.library.register_fake(gather, _gather_fake, lib=_library)
torch.library.register_fake(reduce, _reduce_fake, lib=_library)
