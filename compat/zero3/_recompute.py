"""Graph passes that gather a weight again rather than keep it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import CheckpointPolicy

from compat._engine.source_digest import source_digest
from compat._graph import hints, read
from compat._graph.rules import rule_of
from compat.zero3._ops import gather


def _weight_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Each gather, and each view, cast or elementwise function of gathered weights alone."""
    found: dict[torch.fx.Node, None] = {}
    for node in graph.nodes:
        tensors = [arg for arg in node.all_input_nodes if not isinstance(arg.meta.get("val"), torch.SymInt)]
        is_cheap = rule_of(node).is_copy or read.is_getitem(node)
        derived = is_cheap and tensors and all(arg in found for arg in tensors)
        if node.target is gather or derived:
            found[node] = None
    return list(found)


def mark_for_recompute(joint: torch.fx.Graph) -> None:
    """Before partitioning: no weight is saved for backward."""
    for node in _weight_nodes(joint):
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # The partitioner saves a tagged node that feeds a checkpointed region with a higher id.
        node.meta["ac_graph_id"] = sys.maxsize


def split_distant_uses(graph: torch.fx.Graph, reuse_distance: int) -> None:
    """After partitioning: gather just before use, and again if too many elements came in since the last.

    Otherwise a backward that recomputes many layers holds all their weights until their gradients.
    """
    originals = _weight_nodes(graph)
    is_original = set(originals).__contains__
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    last_use: dict[torch.fx.Node, int] = {}
    gathered = 0

    def recent_copy(node: torch.fx.Node) -> torch.fx.Node:
        nonlocal gathered
        if not is_original(node):
            return node
        if node not in copies or gathered - last_use[node] > reuse_distance:
            copies[node] = graph.node_copy(node, recent_copy)
            if node.target is gather:
                gathered += hints.numel(node)
        last_use[node] = gathered
        return copies[node]

    for user in [node for node in graph.nodes if not is_original(node)]:
        for node in filter(is_original, user.all_input_nodes):
            with graph.inserting_before(user):
                user.replace_input_with(node, recent_copy(node))
    for node in reversed(originals):
        graph.erase_node(node)


class InductorPass(CustomGraphPass):
    """One of the passes above, for a custom-pass setting of Inductor. The user's own passes run first."""

    def __init__(self, theirs: Any, ours: Callable[..., None], *arguments: int) -> None:
        self._theirs = [theirs] if callable(theirs) else list(theirs or ())
        self._ours, self._arguments = ours, arguments

    def __call__(self, graph: torch.fx.Graph) -> None:
        for theirs in self._theirs:
            theirs(graph)
        self._ours(graph, *self._arguments)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._theirs]
        return None if None in theirs else (source_digest([self._ours]), *self._arguments, *theirs)


def inductor_passes(setting: Callable[[str], Any], reuse_distance: int) -> dict[str, InductorPass]:
    joint, partitioned = "joint_custom_post_pass", "post_grad_custom_post_pass"
    return {
        joint: InductorPass(setting(joint), mark_for_recompute),
        partitioned: InductorPass(setting(partitioned), split_distant_uses, reuse_distance),
    }
