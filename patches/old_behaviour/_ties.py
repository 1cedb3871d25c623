"""Derivatives of operators that choose each entry from one of their operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# From the operands to where the one at some place is chosen.
Rule = Callable[..., Tensor]


def in_clamp(place: int, x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    if low is None or high is None:
        return in_clamp_max(bool(place), x, high) if low is None else in_clamp_min(place, x, low)
    if place == 0:
        return (x >= low) & (x <= high)
    # Where the bounds cross, the upper one is the result.
    return (x < low) & (low <= high) if place == 1 else (x > high) | (high < low)


def in_clamp_min(place: int, x: Tensor, low: Any) -> Tensor:
    return x < low if place else x >= low


def in_clamp_max(place: int, x: Tensor, high: Any) -> Tensor:
    return x > high if place else x <= high


def in_fmax(place: int, first: Tensor, second: Tensor) -> Tensor:
    is_first = (first >= second) | second.isnan()
    return ~is_first if place else is_first


def in_fmin(place: int, first: Tensor, second: Tensor) -> Tensor:
    is_first = (first <= second) | second.isnan()
    return ~is_first if place else is_first


def _where_chosen(ctx: Any, place: int, saved: tuple[Any, ...], values: Tensor) -> Tensor:
    operands = [number if each is None else each for each, number in zip(saved, ctx.numbers, strict=True)]
    return torch.where(ctx.rule(place, *operands), values, 0)


class Choice(_SingleLevelFunction):
    """It stands where torch's own node would, so each of `torch.func`'s transforms applies it in turn."""

    @staticmethod
    def forward(ctx: Any, rule: Rule, compute: Callable[..., Tensor], *operands: Any) -> Tensor:
        result, tensors = (
            compute(*operands),
            [each if isinstance(each, Tensor) else None for each in operands],
        )
        ctx.rule, ctx.dtype = rule, result.dtype
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in operands]
        ctx.set_materialize_grads(False)  # or an optimizer would step a parameter that got no gradient
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        with torch._C.DisableTorchFunctionSubclass():
            shares = [
                _where_chosen(ctx, n, saved, gradient) if need else None for n, need in enumerate(needs)
            ]
        return None, None, *shares

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        # The compiled backward reads the rule and the numbers from `ctx`, under Dynamo's guards.
        return (ctx._autograd_function_id,)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # An outer transform in forward mode must see this code.
        with forward_ad._set_fwd_grad_enabled(True), torch._C.DisableTorchFunctionSubclass():
            first, *rest = (
                _where_chosen(ctx, place, ctx.saved_tensors, each)
                for place, each in enumerate(tangents[2:])
                if each is not None
            )
            return sum(rest, first).to(ctx.dtype)


def choose(rule: Rule, compute: Callable[..., Tensor], *operands: Any) -> Tensor:
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def for_outer_transforms(*operands: Any) -> Tensor:
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            return compute(*operands)

    with enable_single_level_autograd_function():
        return Choice.apply(rule, for_outer_transforms, *operands)  # type: ignore[attr-defined]
