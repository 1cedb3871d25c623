"""Which forward values may be recomputed on a long sequence, and which are saved."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from compat._nodes import ancestors, argument
from compat.long_context import ops
from compat.long_context.anchors import find_anchors, streams_around_attention


@dataclass(frozen=True)
class Recipe:
    """How much to recompute, as shares of the graph counted from its start. All zero is stock."""

    layers: float = 0
    attention: float = 0


def can_recompute_attention(node: Node) -> bool:
    """Torch's own kernels are pure unless they draw a dropout mask."""
    return bool(ops.op_name(node)) and argument(node, "dropout_p", default=1) == 0


def _would_multiply(forward: Sequence[Node]) -> set[Node]:
    """Operands of library kernels that are smaller saved than rebuilt, such as a mask.

    Unless it is saved, Inductor writes out a broadcast operand with all its repeats, and a shared one once
    for each attention op, all at the same moment.
    """
    broadcast = {
        ops.base_of(source)
        for node in filter(ops.is_library_kernel, forward[0].graph.nodes)
        for source in filter(ops.is_broadcast, node.all_input_nodes)
    }
    readers = Counter(
        base
        for node in filter(ops.is_attention, forward)
        for base in set(map(ops.base_of, node.all_input_nodes))
    )
    shared = {base for base, count in readers.items() if count > 1}
    return {node for node in broadcast | shared if not ops.is_library_kernel(node)}


def ends_in_loss(forward: Sequence[Node], results: Sequence[Node]) -> bool:
    """Whether every layer feeds a scalar result. A block's auxiliary loss does not count."""
    nodes = forward[0].graph.nodes
    if not any(ops.is_tangent(node) and math.prod(ops.shape(node)) == 1 for node in nodes):
        return False
    feeding = ancestors(node for node in results if ops.is_float(node) and math.prod(ops.shape(node)) == 1)
    return all(node in feeding for node in forward if ops.op_name(node) in ops.MATMULS)


def decide(forward: Sequence[Node], recipe: Recipe, save_head: bool = False) -> dict[Node, bool]:
    """Whether to ban each node from recomputation. Nodes left out are torch's to judge."""
    anchors = find_anchors(forward)
    # With nothing saved around it, a recomputed attention would pull in every block before it.
    attention = [
        node
        for index, (node, stream) in enumerate(streams_around_attention(forward).items())
        if can_recompute_attention(node) and (stream or index == 0)
    ]
    recomputed_attention = set(attention[: math.ceil(len(attention) * recipe.attention)])
    # The last blocks are the first to be freed, so they are the ones to leave as they are.
    ends = [index for index, node in enumerate(forward) if node in anchors]
    end = len(forward) if recipe.layers == 1 or not ends else ends[int((len(ends) - 1) * recipe.layers)] + 1

    head = [node for node in forward if ops.op_name(node) in ops.MATMULS][-1:] if save_head else []
    keep = {*anchors, *head, *_would_multiply(forward)}

    bans: dict[Node, bool] = {}
    for node in forward[:end]:
        if node.op != "call_function" or ops.is_getitem(node) or not ops.tensors(node):
            continue
        if "recompute" in node.meta:  # the user's checkpoint region or save policy
            continue
        if node in keep or not (ops.is_pure(node) or node in recomputed_attention):
            bans[node] = True
        elif ops.op_name(node) not in ops.REDUCTIONS:  # small, so torch's reasons to save them stand
            bans[node] = False
    return bans


def drop_redundant(saved: Sequence[Node], bans: dict[Node, bool]) -> list[Node]:
    """Drop the saved values that the backward may rebuild from the others.

    Torch's cut charges for each view as if it were a copy, so it can keep both a tensor and its clone.
    """
    if not saved:
        return []
    nodes = list(saved[0].graph.nodes)
    stored = {ops.base_of(node) for node in saved}
    rebuildable: set[Node] = set()
    for node in nodes:
        may_rerun = bans.get(node) is False or (ops.is_getitem(node) and ops.is_view(node))
        if may_rerun and all(source in stored or source in rebuildable for source in node.all_input_nodes):
            rebuildable.add(node)
    pending = [node for node in saved if ops.base_of(node) in rebuildable and "recompute" not in node.meta]
    kept, seen = set(saved) - set(pending), set(pending)
    while pending:
        node = pending.pop()
        if node in rebuildable or ops.is_view(node):
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
        else:
            kept.add(node)
    return [node for node in nodes if node in kept]
