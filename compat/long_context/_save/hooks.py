"""The two places inside torch's partitioner where our verdicts take hold. Other graphs pass through."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from compat._engine.declaration import Wrap
from compat.long_context._save import verdict

PARTITIONERS = "torch._functorch.partitioners"
# In the metadata of a joint graph's output node: a function that chooses in torch's place.
CHOOSER = "compat_chooser"


def output_of(graph: Graph) -> Node:
    return graph.find_nodes(op="output")[0]


def _choose_saved_values(
    options: Any, original: Callable[..., Any], joint_graph: Graph, node_info: Any, memory_budget: float = 1
) -> Any:
    def solve() -> Any:
        return original(joint_graph, node_info, memory_budget)

    if (choose := output_of(joint_graph).meta.pop(CHOOSER, None)) is None:
        return solve()
    return choose(joint_graph, node_info.is_required_fw, memory_budget, solve)


def _should_ban(options: Any, original: Callable[[Node], Any], node: Node) -> Any:
    reason = original(node)
    match node.meta.get(verdict.KEY):
        case verdict.Verdict.SAVE:
            return reason or "saved by compat's min_cut"
        case verdict.Verdict.RECOMPUTE:
            return None
    return reason


EDITS = (
    Wrap(f"{PARTITIONERS}:choose_saved_values_set", _choose_saved_values),
    Wrap(f"{PARTITIONERS}:solve_min_cut.<locals>.should_ban_recomputation", _should_ban),
)
