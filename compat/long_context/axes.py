"""How each op that we understand carries an axis from its operands to its result."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch.fx import Node

from compat._nodes import argument
from compat.long_context import ops

RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"})


class Axis(NamedTuple):
    """Where the tokens are: dimension `dim` has `outer * tokens * inner` entries, in that order."""

    dim: int
    outer: int = 1
    inner: int = 1


class Split(NamedTuple):
    """One way to run an op on chunks. An operand with no axis is read whole; a result with none is a sum."""

    result: Axis | None
    operands: tuple[Axis | None, ...]


# As in einsum, dimensions with one label run together. None marks one that cannot be split, and a label
# that the result lacks is summed over.
Labels = list[Hashable | None]
Signature = tuple[Labels, list[Labels]]


def _rank(node: Node) -> int:
    return len(ops.shape(node))


def _dim(node: Node, rank: int) -> int:
    return int(argument(node, "dim") or 0) % max(rank, 1)


def _broadcast_labels(operand: Node, node: Node) -> Labels:
    sizes, extra = ops.shape(node), _rank(node) - _rank(operand)
    return [dim if size == sizes[dim] else None for dim, size in enumerate(ops.shape(operand), extra)]


def _broadcast(node: Node) -> Signature:
    return [*range(_rank(node))], [_broadcast_labels(operand, node) for operand in ops.operands(node)]


def _all_but(node: Node, fixed: set[int]) -> Signature | None:
    """For ops that work along some dimensions and keep the others as they are."""
    sizes = ops.shape(node)
    # `cat` accepts an empty 1-D tensor beside those of any rank.
    shapes = [None if ops.shape(operand) == (0,) else ops.shape(operand) for operand in ops.operands(node)]
    if any(other is not None and len(other) != len(sizes) for other in shapes):
        return None
    labels: Labels = [
        dim if dim not in fixed and all(other is None or other[dim] == size for other in shapes) else None
        for dim, size in enumerate(sizes)
    ]
    return labels, [[None] if other is None else labels for other in shapes]


def _along_dim(node: Node) -> Signature | None:
    return _all_but(node, {_dim(node, _rank(node))})


def _slice(node: Node) -> Signature | None:
    # A slice that keeps the size keeps everything, and does so for a chunk too.
    keeps_all = argument(node, "start") in (0, None) and argument(node, "step") == 1
    return _all_but(node, set()) if keeps_all else _along_dim(node)


def _pad(node: Node) -> Signature | None:
    padded = {_rank(node) - 1 - index // 2 for index, amount in enumerate(argument(node, "pad")) if amount}
    return _all_but(node, padded)


def _permute(node: Node) -> Signature:
    rank, name = _rank(node), ops.op_name(node)
    order = [*range(rank)]
    if name == "permute":
        order = [dim % rank for dim in argument(node, "dims")]
    elif name == "t":
        order.reverse()
    elif rank:
        first, second = argument(node, "dim0"), argument(node, "dim1")
        order[first], order[second] = order[second], order[first]
    return [*order], [[*range(rank)]]


def _select(node: Node) -> Signature:
    kept: Labels = [*range(_rank(node))]
    dim = _dim(node, len(kept) + 1)
    return kept, [[*kept[:dim], None, *kept[dim:]]]


def _reduction(node: Node) -> Signature:
    rank, dims = _rank(node.all_input_nodes[0]), argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims
    reduced = {dim % max(rank, 1) for dim in dims or range(rank)}
    kept: Labels = [None if dim in reduced else dim for dim in range(rank)]
    result = kept if _rank(node) == rank else [label for label in kept if label is not None]
    return result, [[*range(rank)] if ops.op_name(node) == "sum" else kept]


def _layer_norm(node: Node) -> Signature:
    normalized = len(argument(node, "normalized_shape"))
    labels: Labels = [*range(_rank(node) - normalized), *[None] * normalized]
    return labels, [labels] + [labels[-normalized:]] * (len(ops.operands(node)) - 1)


def _addmm(node: Node) -> Signature:
    # The inner dimension cannot be split, or each chunk would add the bias.
    return [0, 1], [_broadcast_labels(ops.operands(node)[0], node), [0, None], [None, 1]]


def _embedding(node: Node) -> Signature:
    indices: Labels = [*range(_rank(node) - 1)]
    return [*indices, None], [[None, None], indices]


_RULES: dict[str, Callable[[Node], Signature | None]] = {
    "mm": lambda node: (["m", "n"], [["m", "k"], ["k", "n"]]),
    "bmm": lambda node: (["b", "m", "n"], [["b", "m", "k"], ["b", "k", "n"]]),
    "addmm": _addmm,
    "embedding": _embedding,
    "native_layer_norm": _layer_norm,
    "constant_pad_nd": _pad,
    "select": _select,
    **dict.fromkeys(["alias", "detach", "expand", "full"], _broadcast),
    **dict.fromkeys(["permute", "t", "transpose"], _permute),
    **dict.fromkeys(["slice", "slice_scatter", "slice_backward"], _slice),
    **dict.fromkeys(ops.REDUCTIONS, _reduction),
    **dict.fromkeys(["cat", "split", "split_with_sizes", "gather", "scatter", "scatter_add"], _along_dim),
    **dict.fromkeys(["_softmax", "_log_softmax", "_softmax_backward_data"], _along_dim),
    "_log_softmax_backward_data": _along_dim,
}


def _signature(node: Node) -> Signature | None:
    if ops.is_getitem(node):
        # The ops above that return several tensors keep the axis in the same place in each.
        labels: Labels = [*range(_rank(node))]
        return (labels, [labels]) if _signature(node.all_input_nodes[0]) else None
    rule = _broadcast if ops.is_elementwise(node) else _RULES.get(ops.op_name(node))
    return rule(node) if rule and all(ops.tensors(operand) for operand in ops.operands(node)) else None


def _reshaped(axis: Axis, old: tuple[int, ...], new: tuple[int, ...]) -> Axis | None:
    """The tokens keep their place in row-major order. None if the new shape cuts through them."""
    before, after = math.prod(old[: axis.dim]) * axis.outer, math.prod(old[axis.dim + 1 :]) * axis.inner
    for dim in range(len(new)):
        ahead, behind = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if before % ahead == 0 and after % behind == 0:
            return Axis(dim, before // ahead, after // behind)
    return None


def split_along(node: Node, axis: Axis, operand: int | None = None) -> Split | None:
    """How to run `node` on chunks, given the axis of its result or of one operand. None if it cannot be."""
    if node.op != "call_function" or not ops.nbytes(node):
        return None
    if ops.op_name(node) in RESHAPES:
        if getattr(node.target, "_overloadname", "") == "dtype":
            return None
        old, new = ops.shape(node.all_input_nodes[0]), ops.shape(node)
        result, source = (
            (axis, _reshaped(axis, new, old)) if operand is None else (_reshaped(axis, old, new), axis)
        )
        return Split(result, (source,)) if result and source else None
    if (signature := _signature(node)) is None:
        return None
    label = (signature[0] if operand is None else signature[1][operand])[axis.dim]
    if label is None:
        return None
    result, *sources = (
        axis._replace(dim=labels.index(label)) if label in labels else None
        for labels in (signature[0], *signature[1])
    )
    return Split(result, tuple(sources))
