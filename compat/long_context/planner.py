"""Try recipes on a joint graph, cheapest first, and keep the one that the options ask for."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from compat.long_context import cost, ops
from compat.long_context.chunking import CannotChunk, chunk_graph
from compat.long_context.hooks import Attempt, current_attempt
from compat.long_context.options import Options, parse_bytes
from compat.long_context.plan import Plan, format_bytes, recorded
from compat.long_context.policy import Recipe

log = logging.getLogger("compat.min_cut")

# In order of their FLOPs.
_RECIPES = {
    Recipe(): "stock",
    Recipe(layers=0.5): "recompute half",
    Recipe(layers=1): "recompute",
    Recipe(layers=1, attention=0.5): "recompute half attention",
    Recipe(layers=1, attention=1): "recompute attention",
}
# How many chunks `peak_memory` tries. More of them cost time, and save little.
_CHUNK_COUNTS = (4, 16)

Partition = Callable[[], tuple[GraphModule, GraphModule]]


class Candidate(NamedTuple):
    plan: Plan
    forward: GraphModule
    backward: GraphModule


def _recipes(options: Options) -> list[Recipe]:
    if options.recompute_attention:
        return [Recipe(layers=1, attention=1)]
    # With that setting each run of the partitioner is a collective, so all ranks must make as many.
    if options.peak_memory is None or getattr(torch._functorch.config, "_sync_decision_cross_ranks", False):
        return [Recipe(layers=1)]
    return [recipe for recipe in _RECIPES if recipe.layers == 1 or not options.chunk_tokens]


def _chunk_sizes(options: Options, recipe: Recipe, sequence: int) -> list[int | None]:
    if options.chunk_tokens or options.peak_memory is None or recipe.layers < 1:
        return [options.chunk_tokens]
    return [None, *(-(-sequence // count) for count in _CHUNK_COUNTS)]


def _maker(node: Node) -> str:
    source = node.all_input_nodes[0] if ops.is_getitem(node) else node
    return ops.op_name(source) or str(source.target)


def _candidates(
    options: Options, joint: GraphModule, partition: Partition, fused: bool
) -> Iterator[Candidate]:
    for recipe in _recipes(options):
        attempt = Attempt(recipe, options.min_sequence, bool(options.chunk_tokens or options.peak_memory))
        token = current_attempt.set(attempt)
        try:
            forward, backward = partition()
        finally:
            current_attempt.reset(token)
        saved = cost.saved_activations(forward, backward)
        saved_by_name = {name: ops.nbytes(node) for node, name in saved.items()}
        saved_by_op = Counter[str]()
        for node in saved:
            saved_by_op[_maker(node)] += ops.nbytes(node)
        fallbacks = [attempt.why_stock] if attempt.why_stock else []
        if (
            recipe.attention == 1
            and not fallbacks
            and any(ops.is_attention(n) and ban for n, ban in attempt.bans.items())
        ):
            fallbacks.append(
                "some attention stays saved: it has dropout, is custom, or has no residual around it"
            )
        needed = cost.flops(joint)
        plan = Plan(
            attempt.sequence,
            "stock" if attempt.why_stock else _RECIPES[recipe],
            None,
            dict(saved_by_op.most_common()),
            cost.step_peak_bytes(forward, backward, saved_by_name, fused),
            cost.flops(forward, backward) / needed - 1 if needed else 0.0,
            tuple(fallbacks),
        )
        whole = Candidate(plan, forward, backward)
        if attempt.why_stock:
            yield whole
            return
        for chunk in _chunk_sizes(options, recipe, attempt.sequence):
            yield _chunked(whole, chunk, saved_by_name, fused) if chunk else whole


def _chunked(whole: Candidate, chunk: int, saved: dict[str, int], fused: bool) -> Candidate:
    plan = whole.plan
    try:
        if chunk >= plan.sequence:
            raise CannotChunk(f"the sequence fits in one chunk of {chunk}")
        forward, backward = (
            chunk_graph(m, plan.sequence, chunk, fused) for m in (whole.forward, whole.backward)
        )
        if not any(
            cost.SCRATCH in node.meta for module in (forward, backward) for node in module.graph.nodes
        ):
            raise CannotChunk("no token-wise stretch with a matmul was found")
    except CannotChunk as reason:
        return whole._replace(
            plan=dataclasses.replace(plan, fallbacks=(*plan.fallbacks, f"not chunked: {reason}"))
        )
    peak = cost.step_peak_bytes(forward, backward, saved, fused)
    return Candidate(dataclasses.replace(plan, chunk_tokens=chunk, predicted_peak=peak), forward, backward)


def choose(options: Options, joint: GraphModule, partition: Partition, *, fused: bool) -> Candidate:
    """`partition` runs torch's partitioner on `joint`. `fused` says that Inductor will compile the result."""
    candidates = _candidates(options, joint, partition, fused)
    if options.peak_memory is None:
        return next(candidates)
    limit, tried = parse_bytes(options.peak_memory), []
    for candidate in candidates:
        if candidate.plan.predicted_peak <= limit:
            return candidate
        tried.append(candidate)
    smallest = min(tried, key=lambda candidate: candidate.plan.predicted_peak)
    plan = smallest.plan
    needed = format_bytes(plan.predicted_peak)
    miss = f"no plan fits peak_memory={format_bytes(limit)}; the smallest needs {needed}"
    return smallest._replace(plan=dataclasses.replace(plan, fallbacks=(*plan.fallbacks, miss)))


def announce(options: Options, plan: Plan) -> None:
    """One line per graph: a warning where the user asked for something that they did not get."""
    recorded.append(plan)
    over_limit = options.peak_memory is not None and plan.predicted_peak > parse_bytes(options.peak_memory)
    asked_for_more = options.chunk_tokens or options.recompute_attention or options.peak_memory
    fell_back = asked_for_more and plan.fallbacks and plan.sequence >= options.min_sequence
    log.log(logging.WARNING if over_limit or fell_back else logging.INFO, "compat: min_cut: %s", plan)


def announce_failure(error: Exception) -> None:
    recorded.append(Plan(0, "stock", None, {}, 0, 0.0, (f"planning failed: {error!r}",)))
    log.warning("compat: min_cut: planning failed, so this graph is partitioned as in stock", exc_info=error)
