"""Carry one value from loop to loop, where the later loop can cheaply make several others from it.

A norm's backward reads the stream in fp32, the normed stream and its scaled copy: four times the bytes.
"""

from collections import defaultdict
from collections.abc import Collection

from torch.fx import Node

from compat._graph import hints, read
from compat._graph.rules import rule_of

# The whole and pinned nodes behind each node's operands, and whether each flows in chunk by chunk.
Sources = dict[Node, list[tuple[Node, bool]]]
# A value this many times smaller, such as a norm's scale, costs nothing to carry.
_SMALL = 8


def _parent(node: Node, sources: Sources) -> Node | None:
    """The one large value that a cheap op makes `node` from."""
    if read.is_getitem(node) or not rule_of(node).is_copy:
        return None
    large = {each for each in sources[node] if _SMALL * hints.nbytes(each[0]) > hints.nbytes(node)}
    if len(large) != 1:
        return None
    ((source, flowing),) = large
    return source if flowing and not read.is_getitem(source) else None


def to_repeat(loop: Collection[Node], sources: Sources) -> set[Node]:
    """Nodes of earlier stages that this loop should compute again."""
    members = set(loop)
    carried = {source for node in loop for source, flowing in sources[node] if flowing} - members
    chains: dict[Node, list[list[Node]]] = defaultdict(list)
    for value in carried:
        chain = [value]
        while parent := _parent(chain[-1], sources):
            chain.append(parent)
        chains[chain[-1]].append(chain)
    return {
        node
        for root, found in chains.items()
        if sum(hints.nbytes(chain[0]) for chain in found) > hints.nbytes(root)
        for chain in found
        for node in chain[:-1]
    }
