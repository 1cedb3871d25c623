"""The cross-entropy of a linear head, over slabs of the vocabulary.

Chunks of tokens must sum the weight's gradient in fp32, which in half precision takes three times its
size. Here each slab of that gradient is made at once, and the sum is of the hidden states' gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compat.huggingface import _foreign
from compat.huggingface._compiled import Call, Compiled, Cost
from compat.huggingface._head.cross_entropy import is_target, is_usual, reduced
from compat.huggingface._head.logits import Change, Logits, changed
from compat.long_context._chunk.totals import add_product
from compat.long_context.plan import Plan

_LOGITS_IN_A_SLAB = {"cpu": 2**19}
_LOGITS_IN_A_SLAB_ON_A_GPU = 2**26
_NARROWEST = 128
_RESHAPES = ("view", "reshape", "flatten", "contiguous")


def saves_memory(hidden: Tensor, weight: Tensor) -> bool:
    return hidden.itemsize == 2 and len(hidden) < len(weight)


def suits_the_layer(layer: Any, hidden: Tensor) -> bool:
    """`hidden` has the product's dtype."""
    return (
        type(layer).forward is nn.Linear.forward
        and layer.weight.requires_grad
        and (F.linear is torch._C._nn.linear or _foreign.is_for_sharding(F.linear))
        and saves_memory(hidden, layer.weight)
        and (layer.weight.dtype == hidden.dtype or torch.is_autocast_enabled(hidden.device.type))
    )


def is_by_token(logits: Logits, hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether each row of the changed logits is that of one token. The last two go to the loss."""
    cuts = any(
        change.method == "__getitem__" or "rounding_mode" in change.kwargs for change in logits.changes
    )
    return not cuts and is_usual(logits, args, kwargs) and len(logits) == hidden.shape[:-1].numel()


def elementwise(changes: Sequence[Change]) -> tuple[Change, ...]:
    return tuple(change for change in changes if change.method not in _RESHAPES)


def suits(layer: Any, hidden: Tensor, logits: Logits, args: Any, kwargs: dict[str, Any]) -> bool:
    is_plain = suits_the_layer(layer, hidden) and type(layer.weight) in (Tensor, nn.Parameter)
    return is_plain and is_by_token(logits, hidden, args, kwargs)


def reduce_slab(raw: Tensor, changes: Sequence[Change], target: Tensor, lse: Tensor, picked: Tensor) -> Any:
    logits = changed(raw, changes).float()
    picked = picked + torch.where(is_target(raw, target), logits, 0).sum(1)
    return torch.logaddexp(lse, logits.logsumexp(1)), picked


def differentiate_slab(
    raw: Tensor, changes: Sequence[Change], target: Tensor, lse: Tensor, scale: Tensor
) -> Any:
    logits, slope = raw, torch.ones_like(raw, dtype=torch.float32)
    for change in changes:
        logits = changed(logits, [change])
        if change.method == "tanh":
            slope = slope * (1 - logits.float().square())
        elif change.method not in ("float", "to"):  # a factor or a divisor
            slope = changed(slope, [change])
    chances = (logits.float() - lse[:, None]).exp()
    return ((chances - is_target(raw, target).float()) * scale[:, None] * slope).to(raw.dtype)


KERNELS = (reduce_slab, differentiate_slab)


def _width(hidden: Tensor) -> int:
    logits = _LOGITS_IN_A_SLAB.get(hidden.device.type, _LOGITS_IN_A_SLAB_ON_A_GPU)
    return max(logits // len(hidden) // _NARROWEST, 1) * _NARROWEST


def cost(hidden: Tensor, weight: Tensor) -> Cost:
    """Both gradients, the sum behind one of them, and a slab's logits with their gradient."""
    tokens, width = len(hidden), _width(hidden)
    peak = weight.nbytes + 4 * hidden.numel() + max(2 * hidden.numel(), 4 * tokens * width)
    plan = Plan(
        tokens, f"recompute in slabs of {width} words", None, {"logsumexp": 4 * tokens}, peak, 1 / 3, ()
    )
    return Cost(plan, tokens)


def _slabs(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Any]]:
    for start in range(0, len(weight), width := _width(hidden)):
        rows = slice(start, start + width)
        yield rows, weight[rows].to(hidden.dtype), None if bias is None else bias[rows].to(hidden.dtype)


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
    ) -> Tensor:
        ctx.changes, reduce, ctx.differentiate = rest
        lse = hidden.new_full(target.shape, -torch.inf, dtype=torch.float32)
        picked = torch.zeros_like(lse)
        for rows, *slab in _slabs(hidden, weight, bias):
            lse, picked = reduce(
                Call(), F.linear(hidden, *slab), ctx.changes, target - rows.start, lse, picked
            )
        ctx.save_for_backward(hidden, weight, bias, target, lse)
        return lse - picked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, weight, bias, target, lse = ctx.saved_tensors
        of_hidden, of_weight = torch.empty_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        of_bias = None if bias is None else torch.empty_like(bias)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, slab, slab_bias in _slabs(hidden, weight, bias):
                rest = (ctx.changes, target - rows.start, lse, gradient)
                of_slab = ctx.differentiate(Call(), F.linear(hidden, slab, slab_bias), *rest)
                of_weight[rows] = of_slab.T @ hidden
                add_product(of_hidden, of_slab, slab, is_first=rows.start == 0)
                if of_bias is not None:
                    of_bias[rows] = of_slab.sum(0)
                del of_slab
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None, None, None


def cross_entropy(
    kernels: Sequence[Compiled],
    layer: Any,
    hidden: Tensor,
    changes: Sequence[Change],
    target: Tensor,
    kwargs: Any,
) -> Tensor:
    """`kernels` are the `KERNELS`, compiled."""
    losses = _Losses.apply(hidden, layer.weight, layer.bias, target, elementwise(changes), *kernels)
    return reduced(losses, target, layer.out_features, kwargs)
