"""Run a program: cut its inputs into chunks, call its body on each, and assemble the results."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compat.long_context._chunk import totals
from compat.long_context._chunk.bodies import bodies_for
from compat.long_context._chunk.program import Output, Program, Window, decode

# A size that follows from a count is rounded up to this, as matmul kernels work in tiles.
_ROUND = 64


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def round_down(tokens: int) -> int:
    """To a power of two, and at least 2."""
    return 1 << max(tokens, 2).bit_length() - 1


def _alignment(length: int) -> int:
    """On CUDA, Inductor copies the whole span of an input that does not start at a multiple of 16 bytes."""
    return 16 if length >= 32 else 1


class ChunkSize(NamedTuple):
    """`least` tokens, or more where that would make more than `count` chunks. A count of 0 sets no limit."""

    least: int
    count: int = 0  # type: ignore[assignment]
    # If not 0, `least` is for a batch whose largest input has this many entries at each position.
    entries: int = 0
    # Whether a sequence of up to `least` tokens is one chunk. That has other strides, and compiles again.
    may_be_whole: bool = False

    def for_a_batch(self, entries: int) -> "ChunkSize":
        """More rows need fewer tokens to fill a chunk."""
        if not self.entries or not entries:
            return self
        return self._replace(least=round_down(self.least * self.entries // entries), entries=entries)

    def at(self, tokens: int) -> int:
        if self.may_be_whole and tokens <= self.least:
            return tokens
        by_count = _round_up(-(-tokens // self.count), _ROUND) if self.count else 0
        half = -(-tokens // 2)
        least = self.least - self.least % _alignment(self.least)
        return min(max(least, by_count), _round_up(half, _alignment(half)))


def chunk_lengths(tokens: int, size: ChunkSize, multiple: int) -> list[int]:
    length = _round_up(size.at(tokens), multiple)
    lengths = [min(length, tokens - start) for start in range(0, tokens, length)]
    if lengths[-1] == 1 and length > 2 and multiple == 1:  # a chunk of one token would need a body of its own
        moved = _alignment(length)
        lengths[-2:] = length - moved, 1 + moved
    return lengths


def _unflatten(tensor: Tensor, window: Window | None, variables: Sequence[Any]) -> Tensor:
    if window is None:
        return tensor
    return tensor.unflatten(window.dim, (window.outer.of(variables), -1, window.inner.of(variables)))


def _cut(whole: Tensor, window: Window | None, start: int, length: int) -> Tensor:
    if window is None or window.lead or window.trail or length == whole.shape[window.dim + 1]:
        return whole
    return whole.narrow(window.dim + 1, start, length)


def _store(whole: Tensor, window: Window, chunk: Tensor, start: int) -> None:
    """The chunk's tokens that the result lacks hold no true values, and are dropped."""
    dim, offset = window.dim + 1, start - window.lead
    first, end = max(offset, 0), min(offset + chunk.shape[dim], whole.shape[dim])
    if end - first == chunk.shape[dim] == whole.shape[dim]:
        whole.copy_(chunk)
    elif first < end:
        whole.narrow(dim, first, end - first).copy_(chunk.narrow(dim, first - offset, end - first))


def _collect(
    program: Program, wholes: list[Tensor], results: Sequence[Tensor], start: int, variables: Any
) -> None:
    for whole, output in zip(wholes, program.outputs, strict=True):
        terms = [results[place] for place in output.terms]
        if output.window:
            _store(whole, output.window, _unflatten(terms[0], output.window, variables), start)
        elif len(terms) == 2:
            totals.add_product(whole, *terms, is_first=not start)
        else:
            totals.add(whole, terms[0], is_first=not start)


def _allocate(output: Output, variables: Sequence[Any], chunks: int) -> Tensor:
    is_a_sum = chunks > 1 and not output.window
    return output.allocate(variables, totals.total_dtype(output.dtype.value) if is_a_sum else None)


def _fill(
    text: str, inputs: list[Tensor], results: list[Tensor], symbols: list[int], lengths: list[int]
) -> None:
    program, variables = decode(text), [None, *symbols]
    windows = [declared.window for declared in program.inputs]
    sources = [_unflatten(x.detach(), window, variables) for x, window in zip(inputs, windows, strict=True)]
    targets = [
        _unflatten(x, output.window, variables) for x, output in zip(results, program.outputs, strict=True)
    ]
    bodies = bodies_for(text, sources, symbols, lengths)
    for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
        chunks = [
            _cut(source, window, start, length) for source, window in zip(sources, windows, strict=True)
        ]
        _collect(program, targets, bodies[length](chunks), start, variables)


def run(text: str, inputs: list[Tensor], symbols: list[int], size: ChunkSize) -> list[Tensor]:
    program, variables = decode(text), [None, *symbols]
    tokens = program.tokens.of(variables)
    if program.takes_positions:
        inputs = [*inputs, torch.arange(tokens, device=program.outputs[0].device.name)]
    cut = (x for x, declared in zip(inputs, program.inputs, strict=True) if declared.window)
    entries = max((x.numel() for x in cut), default=0)
    lengths = chunk_lengths(tokens, size.for_a_batch(entries // max(tokens, 1)), program.multiple)
    # The casts that autocast wanted are already in the program.
    with torch.no_grad(), torch._C._DisableAutocast():
        results = [_allocate(output, variables, len(lengths)) for output in program.outputs]
        _fill(text, inputs, results, symbols, lengths)
        for place, output in enumerate(program.outputs):  # one at a time, so that each total is freed in turn
            results[place] = results[place].to(output.dtype.value)
    return results
