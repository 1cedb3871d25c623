"""Log-probabilities and other statistics of a linear head's logits, over slabs of the vocabulary.

Chunks of tokens must sum the weight's gradient in fp32, which in half precision takes three times its
size. Here each slab of that gradient is made at once, and the sum is of the hidden states' gradient.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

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


def keeps_tokens(changes: Sequence[Change]) -> bool:
    """Whether each entry stays where it is."""
    return not any(change.method in ("__getitem__", "view", "reshape", "flatten") for change in changes)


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


class Statistics(NamedTuple):
    """For each token, in fp32. The first two have gradients. All but the first are None unless asked for."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None


def _first_totals(hidden: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    starts = {"lse": -torch.inf, "picked": 0.0}
    for name, start in {"entropy": 0.0, "log_sum_sq_probs": -torch.inf, "mean_logits": 0.0}.items():
        starts |= {name: start} if name in wanted else {}
    starts |= {"best": -torch.inf, "is_top1": 0.0} if "is_top1" in wanted else {}
    return {
        name: hidden.new_full(hidden.shape[:1], start, dtype=torch.float32) for name, start in starts.items()
    }


def reduce_slab(raw: Tensor, changes: Sequence[Change], target: Tensor, totals: dict[str, Tensor]) -> Any:
    logits = changed(raw, changes).float()
    lse = torch.logaddexp(totals["lse"], logits.logsumexp(1))
    new = {"lse": lse, "picked": totals["picked"] + torch.where(is_target(raw, target), logits, 0).sum(1)}
    if "entropy" in totals:  # until the end, the expected logit
        own = ((logits - lse[:, None]).exp() * logits).sum(1)
        new["entropy"] = totals["entropy"] * (totals["lse"] - lse).exp() + own
    if "log_sum_sq_probs" in totals:
        new["log_sum_sq_probs"] = torch.logaddexp(totals["log_sum_sq_probs"], (2 * logits).logsumexp(1))
    if "mean_logits" in totals:
        new["mean_logits"] = totals["mean_logits"] + logits.sum(1)
    if "is_top1" in totals:  # the first of equals wins, as in `argmax`
        best, word = logits.max(1)
        new["is_top1"] = torch.where(best > totals["best"], (word == target).float(), totals["is_top1"])
        new["best"] = torch.maximum(best, totals["best"])
    return new


def _finished(totals: dict[str, Tensor], words: int) -> Statistics:
    lse = totals["lse"]
    endings: dict[str, Callable[[Tensor], Tensor]] = {
        "picked": lambda total: total - lse,
        "entropy": lambda total: lse - total,
        "log_sum_sq_probs": lambda total: total - 2 * lse,
        "mean_logits": lambda total: total / words,
        "is_top1": Tensor.bool,
    }
    return Statistics._make(end(totals[name]) if name in totals else None for name, end in endings.items())


def differentiate_slab(
    raw: Tensor, changes: Sequence[Change], target: Tensor, lse: Tensor, of_log_probs: Tensor, entropy: Any
) -> Any:
    """`entropy` is that statistic and its gradient, or None."""
    logits, slope = raw, torch.ones_like(raw, dtype=torch.float32)
    for change in changes:
        logits = changed(logits, [change])
        if change.method == "tanh":
            slope = slope * (1 - logits.float().square())
        elif change.method not in ("float", "to"):  # a factor or a divisor
            slope = changed(slope, [change])
    log_chances = logits.float() - lse[:, None]
    gradient = (is_target(raw, target).float() - log_chances.exp()) * of_log_probs[:, None]
    if entropy is not None:
        gradient = gradient - entropy[1][:, None] * log_chances.exp() * (log_chances + entropy[0][:, None])
    return (gradient * slope).to(raw.dtype)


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


class Task(NamedTuple):
    # The `KERNELS`, compiled.
    kernels: Sequence[Compiled]
    changes: Sequence[Change]
    wanted: Collection[str] = ()
    # Given the weight and the bias, it makes them whole for the backward.
    gathered: Callable[..., Any] = lambda *_: contextlib.nullcontext()


class OverSlabs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, task: Task
    ) -> Any:
        totals = _first_totals(hidden, task.wanted)
        for rows, *slab in _slabs(hidden, weight, bias):
            totals = task.kernels[0](
                Call(), F.linear(hidden, *slab), task.changes, target - rows.start, totals
            )
        results, ctx.task = _finished(totals, len(weight)), task
        # Not the entropy itself, which the caller may overwrite.
        ctx.save_for_backward(hidden, weight, bias, target, totals["lse"], totals.get("entropy"))
        ctx.mark_non_differentiable(*(each for each in results[2:] if each is not None))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_log_probs: Tensor | None, of_entropy: Tensor | None, *_: Any) -> Any:
        (hidden, weight, bias, target, lse, expected), task = ctx.saved_tensors, ctx.task
        of_log_probs = torch.zeros_like(lse) if of_log_probs is None else of_log_probs.contiguous()
        entropy = None if of_entropy is None else (lse - expected, of_entropy.contiguous())
        with task.gathered(weight, bias), torch.autocast(hidden.device.type, enabled=False):
            of_hidden, of_weight, of_bias = (
                torch.empty_like(each, dtype=dtype) if is_needed else None
                for each, dtype, is_needed in zip(
                    (hidden, weight, bias), (torch.float32, None, None), ctx.needs_input_grad, strict=False
                )
            )
            for rows, slab, slab_bias in _slabs(hidden, weight, bias):
                rest = (task.changes, target - rows.start, lse, of_log_probs, entropy)
                of_slab = task.kernels[1](Call(), F.linear(hidden, slab, slab_bias), *rest)
                if of_weight is not None:
                    of_weight[rows] = of_slab.T @ hidden
                if of_hidden is not None:
                    add_product(of_hidden, of_slab, slab, is_first=rows.start == 0)
                if of_bias is not None:
                    of_bias[rows] = of_slab.sum(0)
                del of_slab
        return None if of_hidden is None else of_hidden.to(hidden.dtype), of_weight, of_bias, None, None


def statistics(task: Task, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Statistics:
    """`hidden` has a row for each token, in the product's dtype."""
    return Statistics(*OverSlabs.apply(hidden, weight, bias, target, task))


def cross_entropy(
    kernels: Sequence[Compiled],
    layer: Any,
    hidden: Tensor,
    changes: Sequence[Change],
    target: Tensor,
    kwargs: Any,
) -> Tensor:
    found = statistics(Task(kernels, elementwise(changes)), hidden, layer.weight, layer.bias, target)
    return reduced(-found.log_probs, target, layer.out_features, kwargs)
