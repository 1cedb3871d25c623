"""Try recipes on a joint graph, and keep the one that the options ask for, or stock if none gains."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from compat._graph import hints, ops, read
from compat.long_context._analysis import lengths
from compat.long_context._analysis.facts import Facts
from compat.long_context._analysis.sequence import find_sequence
from compat.long_context._chunk.runtime import ChunkSize
from compat.long_context._cost import composition, workspaces
from compat.long_context._cost.footprint import Footprint
from compat.long_context._cost.step import Step
from compat.long_context._fallback import Concern, Fallback
from compat.long_context._options import Options, parse_bytes
from compat.long_context._save.partitioner import Graphs, Partitioner, Question
from compat.long_context._save.policy import Recipe
from compat.long_context._trials import Candidate, Trials
from compat.long_context.plan import Plan, format_bytes

# In order of their FLOPs.
_STRATEGIES = {
    Recipe(): "stock",
    Recipe(layers=0.5): "recompute half",
    Recipe(layers=1): "recompute",
    Recipe(layers=1, attention=0.5): "recompute half attention",
    Recipe(layers=1, attention=1): "recompute attention",
}
# What `peak_memory` tries. More chunks cost time, and save little.
_SHARES = (ChunkSize(least=1, count=4), ChunkSize(least=1, count=16))
# A smaller gain than this could be an error of the prediction.
_CLEAR_GAIN = 0.9
# A plan may copy a few small inputs.
_NO_LOSS = 1.01
_SYNC_SETTING = "_sync_decision_cross_ranks"


@dataclass(frozen=True)
class Choice:
    graphs: Graphs
    plan: Plan
    fallbacks: tuple[Fallback, ...]
    has_layers: bool
    stock_peak: int
    # What saving the results of attention takes, or would take.
    attention_bytes: int
    result_bytes: int
    backward_peak: int
    # Whether a value has the four dimensions that attention's have.
    has_heads: bool


def _recipes(options: Options) -> list[Recipe]:
    if options.recompute_attention:
        return [Recipe(layers=1, attention=1)]
    if options.peak_memory is None:
        return [Recipe(layers=1)]
    return [recipe for recipe in _STRATEGIES if recipe.layers == 1 or not options.chunk_tokens]


def _candidates(options: Options, trials: Trials, stock: Candidate) -> Iterator[Candidate]:
    """Those that the options allow, in order of their FLOPs."""
    for recipe in _recipes(options):
        if (tokens := options.chunk_tokens) is not None:
            yield from trials.in_chunks(recipe, [tokens if tokens == "auto" else ChunkSize(tokens)])
            continue
        yield trials.whole(recipe) if recipe.layers else stock
        if options.peak_memory is not None and recipe.layers == 1:
            yield from trials.in_chunks(recipe, _SHARES)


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


def _within_limit(candidates: Iterator[Candidate], limit: int) -> Candidate:
    tried = []
    for candidate in candidates:
        if candidate.footprint.peak_with_results <= limit:
            unknown = [f"the workspace of {op}" for op in workspaces.unknown(candidate.step.nodes)]
            if any(map(hints.has_unknown_size, candidate.step.nodes)):
                unknown.append("sizes that depend on data")
            if not unknown:
                return candidate
            return candidate.noting(f"peak_memory may be exceeded by {', '.join(unknown)}", Concern.LIMIT)
        tried.append(candidate)
    smallest = min(tried, key=lambda candidate: candidate.footprint.peak_with_results)
    needed = format_bytes(smallest.footprint.peak_with_results)
    reason = f"no plan fits peak_memory={format_bytes(limit)}; the smallest needs {needed}"
    return smallest.noting(reason, Concern.LIMIT)


def _pick(options: Options, trials: Trials, stock: Candidate) -> Candidate:
    """If `stock` has a fallback, that is why there is no other candidate."""
    candidates = iter([stock]) if stock.fallbacks else _candidates(options, trials, stock)
    if options.peak_memory is not None:
        return _within_limit(candidates, parse_bytes(options.peak_memory))
    if (ours := next(candidates)) is stock:
        return stock
    if ours.chunk_tokens or options.recompute_attention:
        if ours.footprint.peak > _NO_LOSS * stock.footprint.peak:
            return ours.noting(f"stock would peak lower, at {format_bytes(stock.footprint.peak)}")
        return ours
    if not options.is_one_block and (reason := why_no_gain(ours.footprint, stock.footprint, ours.step)):
        return dataclasses.replace(stock, fallbacks=ours.fallbacks).noting(reason)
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
        tuple(fallback.reason for fallback in candidate.fallbacks),
    )
    plan.at_peak.update(composition.of(candidate.footprint.highest, step))
    return plan


def _analyse(options: Options, partitioner: Partitioner, question: Question | None) -> Facts:
    forward = question.forward if question else []
    accept_flat = options.fixes_the_plan or options.peak_memory is not None
    results = read.outputs(partitioner.joint.graph, partitioner.result_count)
    return Facts(forward, results, find_sequence(forward, accept_flat=accept_flat), options.is_one_block)


@contextlib.contextmanager
def _admission(options: Options, facts: Facts, question: Question | None) -> Iterator[str]:
    """Yields why the graph stays as in stock, or nothing. Inside, sizes are those of the call to plan for."""
    sizes = None
    if question is None:
        refusal = "the graph has no backward"
    elif not facts.sequence.length:
        refusal = "no sequence of a known length was found"
    elif question.memory_budget != 1:
        refusal = f"activation_memory_budget={question.memory_budget} is in force"
    else:
        sizes = lengths.planned_sizes(facts.sequence.size, options.min_sequence)
        refusal = f"the sequence is shorter than min_sequence={options.min_sequence}" * (sizes is None)
    with hints.assuming(sizes or {}):
        yield refusal


def choose(options: Options, partitioner: Partitioner, *, fused: bool, caveat: str = "") -> Choice:
    """`fused` says that Inductor will compile the result. `caveat` is added to the plan of a long graph."""
    # With that setting each run of the partitioner is a collective, so every rank makes exactly one such run.
    is_synced = getattr(torch._functorch.config, _SYNC_SETTING, False)
    unsynced = {_SYNC_SETTING: False} if is_synced else {}
    with torch._functorch.config.patch(unsynced):
        graphs, question = partitioner.as_in_stock()
    facts = _analyse(options, partitioner, question)
    trials = Trials(partitioner, facts, fused)
    with _admission(options, facts, question) as refusal:
        stock = trials.stock(graphs)
        with torch._functorch.config.patch(unsynced):
            chosen = _pick(options, trials, stock.noting(refusal) if refusal else stock)
        if is_synced:
            chosen = trials.repeat(chosen)
        if caveat and facts.sequence.length >= options.min_sequence:
            chosen = chosen.noting(caveat, Concern.EVERYONE)
        needed = ops.count_needed_flops(partitioner.joint)
        graphs = Graphs(chosen.step.forward, chosen.step.backward)
        mixers = [*facts.stream.around_attention, *filter(ops.is_costly_mixer, facts.forward)]
        plan, attention = _describe(chosen, needed), sum(map(hints.nbytes, mixers))
        results, in_backward = sum(map(hints.nbytes, chosen.step.results)), chosen.footprint.backward_peak
        sizes = stock.footprint.peak, attention, results, in_backward
        has_heads = any(len(hints.shape(node)) > 3 for node in stock.step.nodes)
        return Choice(graphs, plan, chosen.fallbacks, needed > 0, *sizes, has_heads)
