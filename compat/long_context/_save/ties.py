"""Find the values that the backward needs bit for bit, as it compares them with what was made from them.

A rebuilt value may differ in its last bits. The backward of `amax` would then find no entry that equals the
maximum, and divide by zero; a mask of the top k would lose its last entry.
"""

from collections.abc import Sequence

from torch.fx import Node

from compat._graph import ops, read
from compat._graph.rules import Kind

# The last three compare inside their kernels.
_COMPARISONS = {"eq", "ne", "ge", "gt", "le", "lt"}
_COMPARISONS |= {"_segment_reduce_backward", "_cdist_backward", "_pdist_backward"}
_CHOICES = {
    "amax",
    "amin",
    "max",
    "min",
    "topk",
    "sort",
    "kthvalue",
    "median",
    "nanmedian",
    "cummax",
    "cummin",
}


def _read_from_forward(node: Node, forward: set[Node]) -> set[Node]:
    if node in forward:
        return {node}
    rest = read.ancestors([node], stop_at=forward)
    if any(map(read.is_tangent, rest)):
        return set()
    return {source for each in rest for source in each.all_input_nodes if source in forward}


def _maker(node: Node) -> Node:
    base = ops.base_of(node)
    return base.all_input_nodes[0] if read.is_getitem(base) else base


def _measures_from_a_choice(comparison: Node) -> bool:
    """Whether it is made, entry by entry, of a value and one of that value's entries, as `max - x > 0`."""
    sources, seen, waiting = set[Node](), set[Node](), list(comparison.all_input_nodes)
    while waiting:
        if (node := waiting.pop()) not in seen and read.is_float(node):
            seen.add(node)
            if ops.is_view(node) or ops.kind(node) is Kind.ELEMENTWISE:
                waiting += node.all_input_nodes
            else:
                sources.add(_maker(node))
    choices = {each for each in sources if read.op_name(each) in _CHOICES}
    # A softmax also subtracts its maximum from a sum, and the result is the same for any other shift.
    if choices:
        choices -= read.ancestors(sources - choices)
    return not seen.isdisjoint(read.ancestors(each.all_input_nodes[0] for each in choices))


def compared_exactly(forward: Sequence[Node]) -> set[Node]:
    in_forward, found = set(forward), set[Node]()
    for node in forward[0].graph.nodes:
        floats = list(filter(read.is_float, node.all_input_nodes))
        if read.op_name(node) not in _COMPARISONS:
            continue
        if node in in_forward and _measures_from_a_choice(node):
            found.add(node)
        if len(floats) < 2:
            continue
        sides = {_maker(value) for each in floats for value in _read_from_forward(each, in_forward)}
        earlier = sides & read.ancestors(source for side in sides for source in side.all_input_nodes)
        if earlier:
            # Saved, a comparison of the forward stays as it was made.
            found |= {node} if node in in_forward else sides
    return found
