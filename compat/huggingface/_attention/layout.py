"""Cut a mask into pieces that a kernel can run with no mask, or with a small one."""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Fewer queries than this are not worth a kernel launch of their own.
_SHORTEST_PIECE = 32
_BAND_QUERIES = {"cpu": 256}
_BAND_QUERIES_ON_A_GPU = 2048
# How much of a mask exists at once while it is read.
_ENTRIES_AT_ONCE = {"cpu": 2**19}
_ENTRIES_AT_ONCE_ON_A_GPU = 2**26


class Shape(enum.IntEnum):
    """Which of a piece's keys its queries see."""

    NONE = 0
    ALL = 1
    CAUSAL = 2
    # Each query has a range of its own.
    BAND = 3


class Piece(NamedTuple):
    row: int
    first_query: int
    end_query: int
    first_key: int
    end_key: int
    shape: int


class Layout(NamedTuple):
    """Tensors, so that one graph serves every batch."""

    # On the CPU, a line for each piece. Together they cover each query once.
    pieces: Tensor
    # On the device, 2 by rows by queries: the first key that a query sees, and the one after its last.
    ranges: Tensor


class HasGaps(Exception):
    """Some query's keys are not one range."""


def causal_ranges(is_token: Tensor) -> Tensor:
    """From a padding mask on the CPU."""
    count, first = is_token.sum(1, keepdim=True), is_token.byte().argmax(1, keepdim=True)
    positions = torch.arange(is_token.shape[1], device="cpu")
    if not torch.equal(is_token, (first <= positions) & (positions < first + count)):
        raise HasGaps
    return torch.stack(torch.broadcast_tensors(first, torch.minimum(positions + 1, first + count)))


def ranges_of(mask_of: Callable[[int, int], Tensor], rows: int, length: int, device: torch.device) -> Tensor:
    """From any mask. `mask_of(first, count)` gives it for that many queries."""
    step = max(_ENTRIES_AT_ONCE.get(device.type, _ENTRIES_AT_ONCE_ON_A_GPU) // (rows * length), 1)
    parts = []
    for start in range(0, length, step):
        sees = mask_of(start, min(step, length - start))[:, 0].to(torch.uint8)
        count = sees.sum(-1, dtype=torch.int32)
        first, end = sees.argmax(-1), length - sees.flip(-1).argmax(-1)
        parts.append(torch.stack([first, torch.where(count > 0, end, first), count]))
    first, end, count = torch.cat(parts, dim=-1).cpu()
    if not torch.equal(end - first, count):
        raise HasGaps
    return torch.stack([first, end])


def _plain_pieces(row: int, first: Tensor, end: Tensor) -> Iterator[Piece]:
    """Runs of queries that need no mask. Those that see nothing always form one: kernels differ on them."""
    blind, ends_at_itself = end <= first, end == torch.arange(1, len(end) + 1, device="cpu")
    kinds = torch.stack([first, end.masked_fill(ends_at_itself, -1)]).masked_fill(blind, -2)
    changes = (kinds[:, 1:] != kinds[:, :-1]).any(0).nonzero()[:, 0] + 1
    edges = torch.cat([changes.new_zeros(1), changes, changes.new_full((1,), len(end))])
    runs = torch.stack([edges[:-1], edges[1:]], dim=1)
    for start, stop in runs[(edges.diff() >= _SHORTEST_PIECE) | blind[edges[:-1]]].tolist():
        if blind[start]:
            yield Piece(row, start, stop, 0, 0, Shape.NONE)
        elif not ends_at_itself[start]:
            yield Piece(row, start, stop, int(first[start]), int(end[start]), Shape.ALL)
        elif first[start] == start:
            yield Piece(row, start, stop, start, stop, Shape.CAUSAL)


def _pieces(row: int, first: Tensor, end: Tensor, band_queries: int) -> Iterator[Piece]:
    def bands(start: int, stop: int) -> Iterator[Piece]:
        for low in range(start, stop, band_queries):
            high = min(low + band_queries, stop)
            yield Piece(row, low, high, int(first[low:high].min()), int(end[low:high].max()), Shape.BAND)

    covered = 0
    for piece in _plain_pieces(row, first, end):
        yield from bands(covered, piece.first_query)
        yield piece
        covered = piece.end_query
    yield from bands(covered, len(end))


def lay_out(ranges: Tensor, device: torch.device) -> Layout:
    """`ranges` is on the CPU."""
    band_queries = _BAND_QUERIES.get(device.type, _BAND_QUERIES_ON_A_GPU)
    pieces = [
        piece
        for row, (first, end) in enumerate(zip(*ranges, strict=True))
        for piece in _pieces(row, first, end, band_queries)
    ]
    # Dynamo compiles again for a size of 1.
    table = torch.tensor([*pieces, Piece(0, 0, 0, 0, 0, Shape.NONE)], device="cpu")
    torch._dynamo.maybe_mark_dynamic(table, 0)
    return Layout(table, ranges.to(device, torch.int32).contiguous())
