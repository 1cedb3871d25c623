"""Logits that note what the model does to them, until it takes their cross-entropy."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from compat.huggingface._deferred import Deferred
from compat.huggingface._forwards import autocast_device

# Scaling, soft-capping, casts, shifts and reshapes: each is a method of a tensor, and changes none in place.
_NOTED = {
    *("mul", "div", "true_divide", "__mul__", "__rmul__", "__truediv__", "tanh"),
    *("float", "to", "contiguous", "view", "reshape", "flatten", "__getitem__"),
}


def product_dtype(hidden: Tensor) -> torch.dtype:
    """Of a linear layer's result."""
    is_cast = torch.is_autocast_enabled(device := autocast_device(hidden)) and hidden.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else hidden.dtype


class Change(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def changed(logits: Tensor, changes: Sequence[Change]) -> Tensor:
    for method, args, kwargs in changes:
        logits = logits[args[0]] if method == "__getitem__" else getattr(logits, method)(*args, **kwargs)
    return logits


class CrossEntropy(NamedTuple):
    """The arguments of `F.cross_entropy` beside the logits."""

    args: Sequence[Any]
    kwargs: dict[str, Any]


class PerToken(NamedTuple):
    """A function of some tokens' logits, and of the same tokens of each tensor."""

    function: Callable[..., Any]
    tensors: Sequence[Tensor]
    # Whether a call whose tokens are not those of the tensors is left as it is.
    is_optional: bool = False


Loss = CrossEntropy | PerToken


class Logits(Deferred):
    changes: tuple[Change, ...]
    # Of these logits and a `Loss`, which it runs with the head. It may give `NotImplemented`.
    loss: Callable[..., Any]
    has_gradient: bool
    # Of these logits: what the model's caller gets in their place.
    later: Callable[["Logits"], Tensor]
    # All that come from one call of the head, oldest first.
    relatives: list[weakref.ref["Logits"]]

    @classmethod
    def of_a_head(
        cls,
        like: Tensor,
        device: torch.device,
        compute: Callable[[], Tensor],
        loss: Callable[..., Any],
        later: Callable[["Logits"], Tensor],
    ) -> "Logits":
        logits = cls.of(like.shape, like.dtype, device, compute)
        logits.changes, logits.loss, logits.relatives = (), loss, [weakref.ref(logits)]
        logits.later, logits.has_gradient = later, torch.is_grad_enabled()
        return logits

    def for_the_caller(self) -> Tensor:
        return self.later(self) if self.computed is None else self.computed

    def value(self) -> Tensor:
        """All are computed together, since the code that needs one may write to it."""
        with torch.set_grad_enabled(self.has_gradient):
            for reference in self.relatives:
                if (relative := reference()) is not None:
                    Deferred.value(relative)
        return super().value()

    def take_over(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        others = tree_leaves((args, kwargs))
        if name == "cross_entropy" and not any(isinstance(each, Deferred) for each in others):
            return self.loss(self, CrossEntropy(args, kwargs))
        moves = any(isinstance(each, str | torch.device) for each in others)
        if name not in _NOTED or moves or any(isinstance(each, Tensor) for each in others):
            return NotImplemented
        if torch.is_grad_enabled() != self.has_gradient:  # it would be computed in the other mode
            return NotImplemented
        change = [Change(name, tuple(args), kwargs)]
        like = changed(torch.empty(self.shape, dtype=self.dtype, device="meta"), change)
        after = self.of(like.shape, like.dtype, self.device, lambda: changed(Deferred.value(self), change))
        after.changes, after.loss, after.relatives = (*self.changes, *change), self.loss, self.relatives
        after.later, after.has_gradient = self.later, self.has_gradient
        self.relatives.append(weakref.ref(after))
        return after
