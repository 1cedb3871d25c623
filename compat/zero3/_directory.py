"""Leads from an anchor to its weight and to whoever supplies it. Graphs are shared between engines."""

import weakref
from collections.abc import Iterable
from typing import Protocol

import torch

from compat.zero3._weight import Weight


class Supplier(Protocol):
    """What graphs and modules may ask about the weights of one engine."""

    def gather(self, weight: Weight) -> torch.Tensor:
        """A whole copy, outside autograd."""

    def reduce(self, weight: Weight, grad: torch.Tensor) -> None:
        """Take this rank's gradient for the whole weight."""

    def read(self, weight: Weight) -> torch.Tensor:
        """The whole weight, differentiable, for code outside any graph."""

    def adopt(self, tensor: torch.Tensor, weight: Weight) -> None:
        """Note that a gathered copy has left a graph, so that backward need not keep it."""


# Weak, or no engine would ever be freed.
_weights: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()
_suppliers: "weakref.WeakValueDictionary[int, Supplier]" = weakref.WeakValueDictionary()


def enrol(weights: Iterable[Weight], supplier: Supplier) -> None:
    for weight in weights:
        _weights[weight.key], _suppliers[weight.key] = weight, supplier


def look_up(anchor: torch.Tensor) -> tuple[Weight, Supplier]:
    key = int(anchor.item())
    try:
        return _weights[key], _suppliers[key]
    except KeyError:
        raise RuntimeError("this graph's ZeRO-3 engine no longer exists") from None


def supplier_of(weight: Weight) -> Supplier:
    return _suppliers[weight.key]
