"""Give each loop its size of chunks: the one asked for, or the largest that does not set the peak."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy

from compat._graph import exact, hints
from compat.long_context._analysis.sequence import TokenSequence
from compat.long_context._chunk.loop import Loop
from compat.long_context._chunk.rewrite import Sized, find_stages
from compat.long_context._chunk.runtime import ChunkSize, round_down
from compat.long_context._cost import footprint
from compat.long_context._cost.footprint import Footprint
from compat.long_context._cost.step import Step

# A loop may raise the peak by this share for the sake of larger chunks.
_SLACK = 0.02
# A graph for all lengths gets the shares that suit a sequence of this many of its smallest chunks.
_LONG = 32


class _Least(NamedTuple):
    """Below either, a chunk's kernels take less time than their launches and the traffic of the weights."""

    rows: int
    # Of the loop's widest value.
    entries: int


_LEAST = {"cpu": _Least(rows=128, entries=2**17)}
_LEAST_ON_A_GPU = _Least(rows=1024, entries=2**25)


def least_entries(device_type: str, width: int) -> int:
    """In an automatic chunk of a value whose rows have `width` entries."""
    least = _LEAST.get(device_type, _LEAST_ON_A_GPU)
    return max(least.rows * width, least.entries)


class Chunked(NamedTuple):
    step: Step
    footprint: Footprint
    # Of the loop with the smallest chunks, in the call being compiled.
    chunk_tokens: int
    # For each program, how far below the peak the step stays while it runs.
    headroom: dict[str, int]


def _is_tied_to_a_constant(length: Any) -> bool:
    """As when the rows and the length vary, and their product has not. No longer call then fits the graph."""
    symbols = exact.symbols(exact.of(length))
    equations = (each.expr for each in length.node.shape_env.guards if isinstance(each.expr, sympy.Eq))
    return any(
        symbols & each.free_symbols and any(side.is_Integer and side > 1 for side in each.args)
        for each in equations
    )


class Chunker:
    """Loops with the same program, as in equal blocks, get the same size and so share a compiled body."""

    def __init__(self, step: Step, sequence: TokenSequence, fused: bool) -> None:
        self._step, self._sequence, self._fused = step, sequence, fused
        self._stages = find_stages(step.forward, step.backward, sequence, fused)
        self._loops = {loop.text: loop for stages in self._stages for loop in stages.loops}
        self._scratch: dict[tuple[str, int, int], int] = {}

    @property
    def _length(self) -> int:
        return self._sequence.length

    def _sized(self, text: str, size: ChunkSize) -> Sized:
        length = self._length
        if (key := (text, size.at(length), length)) not in self._scratch:
            self._scratch[key] = self._loops[text].scratch_bytes(size.at(length) / length)
        return Sized(size, self._scratch[key])

    def _with(self, sizes: Mapping[str, ChunkSize]) -> Chunked:
        forward, backward = (
            stages.rewrite(lambda loop: self._sized(loop.text, sizes[loop.text])) for stages in self._stages
        )
        step = dataclasses.replace(self._step, forward=forward.module, backward=backward.module)
        predicted, headroom = footprint.predict(step, self._fused), dict[str, int]()
        for call, loop in (forward.calls | backward.calls).items():
            headroom[loop.text] = min(predicted.headroom[call], headroom.get(loop.text, predicted.peak))
        return Chunked(step, predicted, min(size.at(self._length) for size in sizes.values()), headroom)

    def of_size(self, size: ChunkSize) -> Chunked:
        return self._with(dict.fromkeys(self._loops, size))

    def _smallest(self, loop: Loop) -> ChunkSize:
        entries, width = loop.widest
        tokens = least_entries(loop.device_type, width) * self._length // entries
        return ChunkSize(round_down(tokens), entries=loop.largest_input // self._length)

    def _whole_where_free(self, sizes: dict[str, ChunkSize]) -> dict[str, ChunkSize]:
        """A GPU finishes half of a short sequence before the host has launched the other half.

        So a loop runs such a sequence whole, unless that would raise the peak.
        """
        if all(loop.device_type == "cpu" for loop in self._loops.values()):
            return sizes
        halves, chosen = self.of_size(ChunkSize(self._length)), {}
        for text, size in sizes.items():
            loop, share = self._loops[text], min(size.least / self._length, 1)
            allowed = loop.scratch_bytes(share / 2) + share * halves.headroom[text]
            chosen[text] = size._replace(
                may_be_whole=loop.scratch_bytes(share, is_only_chunk=True) <= allowed
            )
        return chosen

    def _largest_shares(self, sizes: Mapping[str, ChunkSize], smallest: Chunked) -> dict[str, ChunkSize]:
        chosen = {}
        for text, size in sizes.items():
            allowed = self._sized(text, size).scratch_bytes + smallest.headroom[text]
            allowed += int(_SLACK * smallest.footprint.peak)
            counts = (2**power for power in range(1, (self._length // size.least).bit_length()))
            larger = (size._replace(count=count) for count in counts)
            chosen[text] = next(
                (each for each in larger if self._sized(text, each).scratch_bytes <= allowed), size
            )
        return chosen

    def automatic(self) -> Chunked:
        """A size is a share of the sequence, so that it suits other lengths than that of this call too."""
        sizes = self._whole_where_free({text: self._smallest(loop) for text, loop in self._loops.items()})
        symbols = exact.symbols(exact.of(self._sequence.size))
        if len(symbols) != 1 or _is_tied_to_a_constant(self._sequence.size):
            chosen = self._largest_shares(sizes, smallest := self._with(sizes))
            return smallest if chosen == sizes else self._with(chosen)
        # In a short call the weights' gradients set the peak, and leave more room than a long one has.
        with hints.assuming(dict.fromkeys(symbols, _LONG * max(size.least for size in sizes.values()))):
            long, step = copy.copy(self), self._step
            long._step = Step.of(
                step.forward, step.backward, step.result_count, self._length, step.ends_in_loss
            )
            chosen = long._largest_shares(sizes, long._with(sizes))
        return self._with(chosen)
