"""Follow the token axis from attention through the graph.

The marks only say where to try. Whether a split is sound is settled op by op, in `axes`.
"""

from collections import deque

from torch.fx import Node

from compat.long_context import ops
from compat.long_context.axes import Axis, Split, split_along

# In a node's metadata, so that the marks of the joint graph reach the forward and the backward.
_MARK = "compat_token_axis"


def mark_token_axes(carriers: list[tuple[Node, int]]) -> None:
    axes = {node: Axis(dim) for node, dim in carriers}
    queue, certain = deque(axes), set(axes)

    def spread(node: Node, split: Split | None) -> None:
        if split is None or axes.get(node, split.result) != split.result:
            return
        for value, axis in zip([node, *ops.operands(node)], [split.result, *split.operands], strict=True):
            if axis is not None and value not in axes:
                axes[value] = axis
                queue.append(value)

    while queue:
        node = queue.popleft()
        spread(node, split_along(node, axes[node]))
        # One `arange` may number both the positions and a vocabulary of the same size, so indices and
        # constants take the axis from their users and do not pass it on.
        if node in certain or (ops.is_float(node) and node.all_input_nodes):
            for user in node.users:
                spread(user, split_along(user, axes[node], ops.operands(user).index(node)))
    for node, axis in axes.items():
        node.meta[_MARK] = tuple(axis)


def copy_token_axis(source: Node, copy: Node) -> None:
    if _MARK in source.meta:
        copy.meta[_MARK] = source.meta[_MARK]


def token_split(node: Node, tokens: int) -> Split | None:
    """How `node` runs on chunks of tokens; None if it runs whole."""

    def axis_of(value: Node) -> Axis | None:
        axis = Axis(*value.meta[_MARK]) if _MARK in value.meta else None
        # A pass may have copied the metadata to a node of another shape.
        fits = axis and ops.shape(value)[axis.dim : axis.dim + 1] == (axis.outer * tokens * axis.inner,)
        return axis if fits else None

    if axis := axis_of(node):
        return split_along(node, axis)
    for position, operand in enumerate(ops.operands(node)):
        if (axis := axis_of(operand)) and (split := split_along(node, axis, position)) and not split.result:
            return split
    return None
