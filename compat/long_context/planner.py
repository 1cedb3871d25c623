"""Try recipes on a joint graph, and keep the one that the options ask for, or stock if none gains."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from compat.long_context import composition, flops, footprint, ops, workspaces
from compat.long_context.chunking import CannotChunk, chunk_graph
from compat.long_context.footprint import Footprint
from compat.long_context.hooks import Attempt, current_attempt
from compat.long_context.options import Options, parse_bytes
from compat.long_context.plan import Plan, format_bytes
from compat.long_context.policy import Recipe
from compat.long_context.step import Step

# In order of their FLOPs.
_STRATEGIES = {
    Recipe(): "stock",
    Recipe(layers=0.5): "recompute half",
    Recipe(layers=1): "recompute",
    Recipe(layers=1, attention=0.5): "recompute half attention",
    Recipe(layers=1, attention=1): "recompute attention",
}
# How many chunks `peak_memory` tries. More of them cost time, and save little.
_CHUNK_COUNTS = (4, 16)
# A smaller gain than this could be an error of the prediction.
_CLEAR_GAIN = 0.9
# A plan may copy a few small inputs.
_NO_LOSS = 1.01
_SYNC_SETTING = "_sync_decision_cross_ranks"

Partition = Callable[[], tuple[GraphModule, GraphModule]]


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    attempt: Attempt
    step: Step
    footprint: Footprint
    chunk_tokens: int | None = None
    fallbacks: tuple[str, ...] = ()

    def noting(self, reason: str) -> "Candidate":
        return dataclasses.replace(self, fallbacks=(*self.fallbacks, reason))


@dataclass(frozen=True)
class Choice:
    plan: Plan
    forward: GraphModule
    backward: GraphModule
    has_layers: bool


class _Trials:
    """Runs torch's partitioner on one joint graph, once for each recipe."""

    def __init__(
        self, options: Options, joint: GraphModule, partition: Partition, result_count: int, fused: bool
    ) -> None:
        self._options, self._joint, self._partition = options, joint, partition
        self._result_count, self._fused = result_count, fused
        self.stock = self.run(Recipe(), chunked=False)
        self._graph = joint.graph

    def run(self, recipe: Recipe, *, chunked: bool) -> Candidate:
        attempt = Attempt(recipe, self._options.min_sequence, chunked, self._result_count)
        if recipe.layers:
            self._joint.graph = copy.deepcopy(self._graph)  # a recipe adds nodes
        token = current_attempt.set(attempt)
        try:
            forward, backward = self._partition()
        finally:
            current_attempt.reset(token)
            if recipe.layers:
                self._joint.graph = self._graph
        step = Step.of(forward, backward, self._result_count, attempt.sequence, attempt.ends_in_loss)
        candidate = Candidate(recipe, attempt, step, footprint.predict(step, self._fused))
        if attempt.why_stock:
            return candidate.noting(attempt.why_stock)
        if recipe.attention == 1 and any(ops.is_attention(n) and ban for n, ban in attempt.bans.items()):
            return candidate.noting(
                "some attention stays saved: it has dropout, is custom, or has no residual around it"
            )
        return candidate

    def in_chunks(self, whole: Candidate, chunk: int) -> Candidate:
        step = whole.step
        if chunk >= step.sequence:
            raise CannotChunk(f"the sequence fits in one chunk of {chunk}")
        forward, backward = (
            chunk_graph(module, step.sequence, chunk, self._fused) for module in (step.forward, step.backward)
        )
        if not any(map(ops.is_loop, [*forward.graph.nodes, *backward.graph.nodes])):
            raise CannotChunk("no token-wise stretch with a matmul was found")
        step = dataclasses.replace(step, forward=forward, backward=backward)
        predicted = footprint.predict(step, self._fused)
        return dataclasses.replace(whole, step=step, footprint=predicted, chunk_tokens=chunk)

    def candidates(self) -> Iterator[Candidate]:
        """Those that the options allow, in order of their FLOPs."""
        options = self._options
        for recipe in _recipes(options):
            if options.chunk_tokens:
                try:
                    yield self.in_chunks(self.run(recipe, chunked=True), options.chunk_tokens)
                except CannotChunk as reason:
                    yield self.run(recipe, chunked=False).noting(f"not chunked: {reason}")
                continue
            yield self.run(recipe, chunked=False) if recipe.layers else self.stock
            if options.peak_memory is not None and recipe.layers == 1:
                whole = self.run(recipe, chunked=True)
                try:
                    for count in _CHUNK_COUNTS:
                        yield self.in_chunks(whole, -(-whole.step.sequence // count))
                except CannotChunk as reason:
                    yield whole.noting(f"not chunked: {reason}")

    def repeat(self, candidate: Candidate) -> Candidate:
        again = self.run(candidate.recipe, chunked=candidate.attempt.will_chunk)
        again = self.in_chunks(again, candidate.chunk_tokens) if candidate.chunk_tokens else again
        return dataclasses.replace(again, fallbacks=candidate.fallbacks)


def _recipes(options: Options) -> list[Recipe]:
    if options.recompute_attention:
        return [Recipe(layers=1, attention=1)]
    if options.peak_memory is None:
        return [Recipe(layers=1)]
    return [recipe for recipe in _STRATEGIES if recipe.layers == 1 or not options.chunk_tokens]


def why_no_gain(ours: Footprint, stock: Footprint, step: Step) -> str:
    """Empty if recomputing is clearly worth it."""
    if step.ends_in_loss and ours.peak > _CLEAR_GAIN * stock.peak:
        return f"recomputing would peak at {format_bytes(ours.peak)}, which is no clear gain"
    # A block's backward runs beside what the block before it holds.
    earlier = int(not step.ends_in_loss and step.continues_a_stack)
    our_peak, stock_peak = (each.peak_with_results + earlier * each.held for each in (ours, stock))
    if our_peak > _NO_LOSS * stock_peak:
        return f"recomputing would raise the peak to {format_bytes(ours.peak_with_results)}"
    if not step.ends_in_loss and ours.held >= _CLEAR_GAIN * stock.held:
        return f"recomputing would still hold {format_bytes(ours.held)}, which is no clear gain"
    return ""


def _within_limit(trials: _Trials, limit: int) -> Candidate:
    tried = []
    for candidate in [trials.stock] if trials.stock.attempt.why_stock else trials.candidates():
        if candidate.footprint.peak_with_results <= limit:
            unknown = [f"the workspace of {op}" for op in workspaces.unknown(candidate.step.nodes)]
            if any(map(ops.has_unknown_size, candidate.step.nodes)):
                unknown.append("sizes that depend on data")
            return (
                candidate.noting(f"peak_memory may be exceeded by {', '.join(unknown)}")
                if unknown
                else candidate
            )
        tried.append(candidate)
    smallest = min(tried, key=lambda candidate: candidate.footprint.peak_with_results)
    needed = format_bytes(smallest.footprint.peak_with_results)
    return smallest.noting(f"no plan fits peak_memory={format_bytes(limit)}; the smallest needs {needed}")


def _pick(options: Options, trials: _Trials) -> Candidate:
    stock = trials.stock
    if options.peak_memory is not None:
        return _within_limit(trials, parse_bytes(options.peak_memory))
    if stock.attempt.why_stock:
        return stock
    ours = next(trials.candidates())
    if ours.chunk_tokens or options.recompute_attention:
        if ours.footprint.peak > _NO_LOSS * stock.footprint.peak:
            return ours.noting(f"stock would peak lower, at {format_bytes(stock.footprint.peak)}")
        return ours
    if reason := why_no_gain(ours.footprint, stock.footprint, ours.step):
        return dataclasses.replace(stock, fallbacks=(*ours.fallbacks, reason))
    return ours


def _describe(candidate: Candidate, needed_flops: int) -> Plan:
    step, saved = candidate.step, Counter[str]()
    for value in step.saved.values():
        saved[value.maker] += value.size
    plan = Plan(
        step.sequence,
        _STRATEGIES[candidate.recipe],
        candidate.chunk_tokens,
        dict(saved.most_common()),
        candidate.footprint.peak,
        step.flops / needed_flops - 1 if needed_flops else 0.0,
        candidate.fallbacks,
    )
    plan.at_peak.update(composition.of(candidate.footprint.highest, step))
    return plan


def choose(
    options: Options, joint: GraphModule, partition: Partition, *, result_count: int, fused: bool
) -> Choice:
    """`partition` runs torch's partitioner on `joint`. `fused` says that Inductor will compile the result."""
    # With that setting each run of the partitioner is a collective, so every rank makes exactly one such run.
    is_synced = getattr(torch._functorch.config, _SYNC_SETTING, False)
    with torch._functorch.config.patch({_SYNC_SETTING: False} if is_synced else {}):
        trials = _Trials(options, joint, partition, result_count, fused)
        chosen = _pick(options, trials)
    if is_synced:
        chosen = trials.repeat(chosen)
    needed = flops.count(joint)
    return Choice(_describe(chosen, needed), chosen.step.forward, chosen.step.backward, needed > 0)
