"""The two places inside torch's partitioner where a recipe takes hold. With no recipe they do nothing."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from compat._engine.declaration import Wrap
from compat.long_context import exposed, ops, policy
from compat.long_context.options import Options
from compat.long_context.sequence import find_sequence
from compat.long_context.tokens import mark_token_axes

PARTITIONERS = "torch._functorch.partitioners"


@dataclass
class Attempt:
    """One run of torch's partitioner: what to try, and what the run found."""

    recipe: policy.Recipe
    min_sequence: int
    will_chunk: bool
    # How many of the joint graph's outputs are the forward's.
    result_count: int
    sequence: int = 0
    ends_in_loss: bool = False
    why_stock: str = "the graph has no backward"
    bans: dict[Node, bool] = field(default_factory=dict)


current_attempt: ContextVar[Attempt | None] = ContextVar("current_attempt", default=None)


def _choose_saved_values(
    options: Options,
    original: Callable[..., Any],
    joint_graph: Graph,
    node_info: Any,
    memory_budget: float = 1,
) -> Any:
    if (attempt := current_attempt.get()) is None:
        return original(joint_graph, node_info, memory_budget)
    forward = [node for node in joint_graph.nodes if node_info.is_required_fw(node)]
    sequence = find_sequence(forward)
    attempt.sequence, attempt.why_stock = sequence.length, ""
    results = ops.outputs(joint_graph, attempt.result_count)
    attempt.ends_in_loss = bool(forward) and policy.ends_in_loss(forward, results)
    if not sequence.length:
        attempt.why_stock = "no sequence of a known length was found"
    elif sequence.length < attempt.min_sequence:
        attempt.why_stock = f"the sequence is shorter than min_sequence={attempt.min_sequence}"
    elif memory_budget != 1:
        attempt.why_stock = f"activation_memory_budget={memory_budget} is in force"
    if attempt.why_stock or not attempt.recipe.layers:
        return original(joint_graph, node_info, memory_budget)
    if attempt.will_chunk and not any(map(ops.is_symbolic, joint_graph.nodes)):
        mark_token_axes(sequence.carriers)
    # After a loss the backward needs the last matmul's result at once. Only in chunks does rebuilding it pay.
    save_head = attempt.ends_in_loss and not attempt.will_chunk
    attempt.bans = policy.decide(forward, attempt.recipe, save_head)
    to_copy = exposed.protect_inputs(forward, attempt.bans)
    # These two bans keep Inductor's kernels small, and would save several values per block.
    with torch._functorch.config.patch(
        ban_recompute_used_far_apart=False, ban_recompute_long_fusible_chains=False
    ):
        saved = original(joint_graph, node_info, memory_budget)
    return exposed.save_copies(policy.drop_redundant(saved, attempt.bans), to_copy, attempt.result_count)


def _should_ban(options: Options, original: Callable[[Node], Any], node: Node) -> Any:
    verdict, attempt = original(node), current_attempt.get()
    ban = attempt.bans.get(node) if attempt else None
    if ban is None:
        return verdict
    return (verdict or "saved by compat's min_cut") if ban else None


EDITS = (
    Wrap(f"{PARTITIONERS}:choose_saved_values_set", _choose_saved_values),
    Wrap(f"{PARTITIONERS}:solve_min_cut.<locals>.should_ban_recomputation", _should_ban),
)
