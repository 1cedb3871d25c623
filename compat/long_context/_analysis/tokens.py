"""Follow the axis of the tokens through a graph.

The result only says where to try. Whether a split is sound is settled op by op, in `compat._graph.axes`.
"""

from collections import deque
from collections.abc import Mapping

from torch.fx import Graph, Node

from compat._graph import exact, read
from compat._graph.axes import Axis, Split, split_along


def follow_tokens(graph: Graph, known: Mapping[str, Axis], tokens: exact.Size) -> dict[Node, Axis]:
    """`known` is by name, as a node keeps its name from the joint graph to the forward and the backward."""
    axes = {node: known[node.name] for node in graph.nodes if node.name in known}
    axes = {node: axis for node, axis in axes.items() if axis.fits(node, tokens)}
    queue = deque(axes)

    def spread(node: Node, split: Split | None) -> None:
        if split is None or axes.get(node, split.result) != split.result:
            return
        for value, axis in zip([node, *read.operands(node)], [split.result, *split.operands], strict=True):
            if axis is not None and value not in axes and axis.fits(value, tokens):
                axes[value] = axis
                queue.append(value)

    while queue:
        node = queue.popleft()
        spread(node, split_along(node, axes[node]))
        # One `arange` may number both the positions and a vocabulary of the same size, so indices and
        # constants take the axis from their users and do not pass it on.
        if read.is_float(node) and (node.op == "placeholder" or read.operands(node)):
            for user in node.users:
                spread(user, split_along(user, axes[node], read.operands(user).index(node)))
    return axes


def token_split(node: Node, axes: Mapping[Node, Axis]) -> Split | None:
    """How `node` runs on chunks of tokens; None if it runs whole."""
    if axis := axes.get(node):
        return split_along(node, axis)
    for position, operand in enumerate(read.operands(node)):
        if (axis := axes.get(operand)) and (split := split_along(node, axis, position)) and not split.result:
            return split
    return None
