"""Graph passes that gather a weight again rather than keep it."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils.checkpoint import CheckpointPolicy

from compat._nodes import is_seeded
from compat.zero3._ops import gather

aten = torch.ops.aten

_COPIES = {
    operator.getitem,
    aten._to_copy.default,
    aten._unsafe_view.default,
    aten.cat.default,
    aten.clone.default,
    aten.constant_pad_nd.default,
    aten.stack.default,
    torch.ops.prims.convert_element_type.default,
}


def _is_cheap_and_weight_sized(node: torch.fx.Node) -> bool:
    target = node.target
    if target in _COPIES:
        return True
    if not isinstance(target, torch._ops.OpOverload) or is_seeded(target):
        return False
    return target.is_view or torch.Tag.pointwise in target.tags


def _weight_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Each gather, and each view, cast or elementwise function of gathered weights alone."""
    found: dict[torch.fx.Node, None] = {}
    for node in graph.nodes:
        tensors = [arg for arg in node.all_input_nodes if not isinstance(arg.meta.get("val"), torch.SymInt)]
        derived = tensors and all(arg in found for arg in tensors) and _is_cheap_and_weight_sized(node)
        if node.target is gather or derived:
            found[node] = None
    return list(found)


def _numel(fake: torch.Tensor) -> int:
    numel: Any = fake.numel()
    return numel.node.hint if isinstance(numel, torch.SymInt) else numel  # int() would add a guard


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
                gathered += _numel(node.meta["val"])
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
        return None if None in theirs else (get_hash_for_files((__file__,)), *self._arguments, *theirs)


def inductor_passes(setting: Callable[[str], Any], reuse_distance: int) -> dict[str, InductorPass]:
    joint, partitioned = "joint_custom_post_pass", "post_grad_custom_post_pass"
    return {
        joint: InductorPass(setting(joint), mark_for_recompute),
        partitioned: InductorPass(setting(partitioned), split_distant_uses, reuse_distance),
    }
