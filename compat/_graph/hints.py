"""Sizes as they are in the call being compiled. They estimate costs, and prove nothing: see `exact`."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Node

from compat._graph import read

_assumed: ContextVar[Mapping[Any, int] | None] = ContextVar("assumed_sizes", default=None)


@contextlib.contextmanager
def assuming(values: Mapping[Any, int]) -> Iterator[None]:
    """Estimate for a call in which these symbols have these values."""
    token = _assumed.set(values)
    try:
        yield
    finally:
        _assumed.reset(token)


def of(size: Any) -> int:
    """Read without a guard; 0 if the size depends on data."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint and (values := _assumed.get()):
        shape_env = size.node.shape_env
        others = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val  # its older name
        return int(size.node.expr.subs(values).xreplace(others))
    return int(size.node.hint or 0)


def shape(node: Node) -> tuple[int, ...]:
    """Of the node's first tensor."""
    return read.shape(node, of)


def numel(node: Node) -> int:
    return math.prod(shape(node))


def nbytes(node: Node) -> int:
    return sum(math.prod(read.sizes(tensor, of)) * tensor.dtype.itemsize for tensor in read.tensors(node))


def is_unknown(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def has_unknown_size(node: Node) -> bool:
    return any(is_unknown(size) for tensor in read.tensors(node) for size in tensor.shape)


def is_broadcast(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    steps = zip(value.shape, value.stride(), strict=True)
    return any(of(size) > 1 and not is_unknown(step) and of(step) == 0 for size, step in steps)
