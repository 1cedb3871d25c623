"""The usual cross-entropy of a language model, written out: a class for each row, and no weights."""

from typing import Any

import torch
from torch import Tensor


def is_usual(logits: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """The last two are the other arguments of `F.cross_entropy`."""
    return (
        logits.ndim == 2
        and len(args) == 1
        and args[0].shape == logits.shape[:1]
        and args[0].dtype == torch.long
        and all(kwargs.get(name) is None for name in ("weight", "size_average", "reduce"))
        and not kwargs.get("label_smoothing")
    )


def is_target(logits: Tensor, target: Tensor) -> Tensor:
    return target[:, None] == torch.arange(logits.shape[1], device=logits.device)


def of_each_row(logits: Tensor, target: Tensor) -> Tensor:
    """In ops that run on chunks, which `nll_loss` does only once Inductor has decomposed it."""
    logits = (
        logits.float() if torch.is_autocast_enabled(logits.device.type) and logits.itemsize < 4 else logits
    )
    return -torch.where(is_target(logits, target), logits.log_softmax(1), 0).sum(1)


def reduced(losses: Tensor, target: Tensor, words: int, kwargs: dict[str, Any]) -> Tensor:
    counts = target != kwargs.get("ignore_index", -100)
    is_valid = ~counts | ((target >= 0) & (target < words))
    torch._assert_async(is_valid.all(), "a label is outside the vocabulary")
    losses, reduction = torch.where(counts, losses, 0), kwargs.get("reduction", "mean")
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)
