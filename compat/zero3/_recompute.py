"""A pass over the joint graph: backward gathers a weight again rather than keep it from forward."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.utils.checkpoint import CheckpointPolicy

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
    if not isinstance(target, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in target.tags:
        return False
    return target.is_view or torch.Tag.pointwise in target.tags


def mark_for_recompute(graph: torch.fx.Graph) -> None:
    """Tag each gather, and each view, cast or elementwise function of gathered weights alone."""
    marked: set[torch.fx.Node] = set()
    for node in graph.nodes:
        tensors = [arg for arg in node.all_input_nodes if not isinstance(arg.meta.get("val"), torch.SymInt)]
        derived = tensors and marked.issuperset(tensors) and _is_cheap_and_weight_sized(node)
        if node.target is gather or derived:
            marked.add(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            # The partitioner saves a tagged node that feeds a checkpointed region with a higher id.
            node.meta["ac_graph_id"] = sys.maxsize


class RecomputePass(CustomGraphPass):
    """For Inductor's `joint_custom_post_pass`. It runs the user's own passes first."""

    def __init__(self, earlier: Callable[..., Any] | Sequence[Callable[..., Any]] | None) -> None:
        self._earlier = [earlier] if callable(earlier) else list(earlier or ())

    def __call__(self, graph: torch.fx.Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        mark_for_recompute(graph)

    def uuid(self) -> Any:
        theirs = [
            earlier.uuid() if isinstance(earlier, CustomGraphPass) else None for earlier in self._earlier
        ]
        return None if None in theirs else (get_hash_for_files((__file__,)), *theirs)
