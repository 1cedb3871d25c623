"""Carry one recipe through the passes: what to save, then chunks, then the cost."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from compat._graph import ops
from compat.long_context._analysis.facts import Facts
from compat.long_context._analysis.lengths import equate_sizes
from compat.long_context._chunk.rewrite import CannotChunk
from compat.long_context._chunk.runtime import ChunkSize
from compat.long_context._chunk.sizing import Chunker
from compat.long_context._cost import footprint
from compat.long_context._cost.footprint import Footprint
from compat.long_context._cost.step import Step
from compat.long_context._fallback import Concern, Fallback
from compat.long_context._save import policy
from compat.long_context._save.partitioner import Graphs, Partitioner
from compat.long_context._save.policy import Recipe
from compat.long_context._save.verdict import Verdict

Chunks = ChunkSize | Literal["auto"]


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    step: Step
    footprint: Footprint
    fallbacks: tuple[Fallback, ...] = ()
    # As asked for, and the tokens that this came to.
    chunks: Chunks | None = None
    chunk_tokens: int | None = None

    def noting(self, reason: str, concern: Concern = Concern.PLAN) -> "Candidate":
        return dataclasses.replace(self, fallbacks=(*self.fallbacks, Fallback(reason, concern)))


@dataclass(frozen=True)
class Trials:
    partitioner: Partitioner
    facts: Facts
    # Whether Inductor will compile the result.
    fused: bool

    def _step(self, graphs: Graphs) -> Step:
        facts = self.facts
        return Step.of(*graphs, self.partitioner.result_count, facts.sequence.length, facts.ends_in_loss)

    def _partition(self, recipe: Recipe, *, chunked: bool) -> tuple[Step, tuple[Fallback, ...]]:
        verdicts = policy.decide(self.facts, recipe, chunked=chunked)
        step = self._step(self.partitioner.with_verdicts(verdicts))
        saved = [node for node, verdict in verdicts.items() if verdict is Verdict.SAVE]
        if recipe.attention == 1 and any(map(ops.is_attention, saved)):
            reason = "some attention stays saved: it has dropout, is custom, or has no residual around it"
            return step, (Fallback(reason),)
        return step, ()

    def stock(self, graphs: Graphs) -> Candidate:
        step = self._step(graphs)
        return Candidate(Recipe(), step, footprint.predict(step, self.fused))

    def whole(self, recipe: Recipe) -> Candidate:
        step, fallbacks = self._partition(recipe, chunked=False)
        return Candidate(recipe, step, footprint.predict(step, self.fused), fallbacks)

    def in_chunks(self, recipe: Recipe, sizes: Sequence[Chunks]) -> Iterator[Candidate]:
        """One for each size, or a single whole one that says why not."""
        sequence = self.facts.sequence
        try:
            first, is_static = sizes[0], not isinstance(sequence.size, torch.SymInt)
            if is_static and first != "auto" and first.least >= sequence.length:
                raise CannotChunk(f"the sequence fits in one chunk of {first.least}")
            equate_sizes(self.partitioner.joint.graph)
            step, fallbacks = self._partition(recipe, chunked=True)
            chunker = Chunker(step, sequence, self.fused)
        except CannotChunk as reason:
            yield self.whole(recipe).noting(f"not chunked: {reason}")
            return
        for size in sizes:
            chunked = chunker.automatic() if size == "auto" else chunker.of_size(size)
            tokens = chunked.chunk_tokens if size == "auto" or size.count else size.least
            yield Candidate(recipe, chunked.step, chunked.footprint, fallbacks, size, tokens)

    def repeat(self, candidate: Candidate) -> Candidate:
        """With exactly one more run of torch's partitioner."""
        if not candidate.recipe.layers:
            again = self.stock(self.partitioner.as_in_stock()[0])
        elif candidate.chunks:
            again = next(self.in_chunks(candidate.recipe, [candidate.chunks]))
        else:
            again = self.whole(candidate.recipe)
        return dataclasses.replace(again, fallbacks=candidate.fallbacks)
