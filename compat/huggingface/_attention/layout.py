"""Cut a mask into pieces that a kernel can run with no mask, or with a small one."""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Fewer queries than this are not worth a kernel launch of their own.
SHORTEST_PIECE = 32
_BAND_QUERIES = {"cpu": 256}
_BAND_QUERIES_ON_A_GPU = 2048
# How much of a mask exists at once.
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
    # The most keys that a query of a causal piece sees, or 0 for no limit.
    window: int = 0


class Layout(NamedTuple):
    """Tensors, so that one graph serves every batch."""

    # On the CPU, a line for each piece. Together they cover each query once.
    pieces: Tensor
    # On the device, 2 by rows by queries: the first key that a query sees, and the one after its last.
    ranges: Tensor


class HasGaps(Exception):
    """Some query's keys are not one range."""


def band_queries(device: torch.device) -> int:
    return _BAND_QUERIES.get(device.type, _BAND_QUERIES_ON_A_GPU)


def entries_at_once(device: torch.device) -> int:
    return _ENTRIES_AT_ONCE.get(device.type, _ENTRIES_AT_ONCE_ON_A_GPU)


def causal_ranges(is_token: Tensor) -> Tensor:
    """From a padding mask on the CPU."""
    count, first = is_token.sum(1, keepdim=True), is_token.byte().argmax(1, keepdim=True)
    positions = torch.arange(is_token.shape[1], device="cpu")
    if not torch.equal(is_token, (first <= positions) & (positions < first + count)):
        raise HasGaps
    return torch.stack(torch.broadcast_tensors(first, torch.minimum(positions + 1, first + count)))


def visible(ranges: Tensor, rows: slice, queries: slice, keys: slice) -> Tensor:
    """That part of the mask which `ranges` stands for."""
    first, end = ranges[:, rows, None, queries, None]
    places = torch.arange(keys.start, keys.stop, device=ranges.device)
    return (places >= first).logical_and_(places < end)


def unmasked(
    rows: int, length: int, device: torch.device, *, is_causal: bool
) -> tuple[tuple[Piece, ...], Tensor]:
    """The pieces and the ranges of a batch that has no mask."""
    places = torch.arange(1, length + 1, dtype=torch.int32, device=device)
    ranges = torch.stack([torch.zeros_like(places), places if is_causal else torch.full_like(places, length)])
    shape = Shape.CAUSAL if is_causal else Shape.ALL
    pieces = tuple(Piece(row, 0, length, 0, length, shape) for row in range(rows))
    return pieces, ranges[:, None].expand(-1, rows, -1)


def ranges_of(mask_of: Callable[[slice, slice], Tensor], bounds: Tensor, device: torch.device) -> Tensor:
    """From any mask, of which `mask_of(queries, keys)` gives a part. No query sees beyond its `bounds`."""
    _, rows, length = bounds.shape
    # An entry takes several bytes here, and one in the dense mask that this must stay below.
    budget = min(entries_at_once(device), max(rows * length**2 // 8, _ENTRIES_AT_ONCE["cpu"])) // rows
    widest = int((bounds[1] - bounds[0]).max())
    step, parts = max(budget // min(length, 2 * widest + int(budget**0.5)), 1), []
    for start in range(0, length, step):
        queries = slice(start, min(start + step, length))
        keys = slice(int(bounds[0, :, queries].min()), int(bounds[1, :, queries].max()))
        sees = mask_of(queries, keys)[:, 0].to(torch.uint8)
        count = sees.sum(-1, dtype=torch.int32)
        first, end = keys.start + sees.argmax(-1), keys.stop - sees.flip(-1).argmax(-1)
        parts.append(torch.stack([first, torch.where(count > 0, end, first), count]))
    first, end, count = torch.cat(parts, dim=-1).cpu()
    if not torch.equal(end - first, count):
        raise HasGaps
    return torch.stack([first, end])


def _plain_pieces(row: int, first: Tensor, end: Tensor, window: int) -> Iterator[Piece]:
    """Runs of queries that need no mask. Those that see nothing always form one: kernels differ on them."""
    places = torch.arange(len(end), device="cpu")
    blind = end <= first
    is_causal = ~blind & (end == places + 1)
    is_full = is_causal & (end - first == window)
    slides = is_full & is_full.roll(1) & (places > 0)
    first = first[places.masked_fill(slides, 0).cummax(0).values]
    kinds = torch.stack([first, end.masked_fill(is_causal, -1)]).masked_fill(blind, -2)
    changes = (kinds[:, 1:] != kinds[:, :-1]).any(0).nonzero()[:, 0] + 1
    starts = torch.cat([changes.new_zeros(1), changes])
    stops = torch.cat([changes, changes.new_full((1,), len(end))])
    is_padding = (end == places) & (first == first.roll(1))
    sees_all = ~is_causal[starts] & ((stops - starts >= SHORTEST_PIECE) | is_padding[starts])
    is_plain = blind[starts] | sees_all | (is_causal & (first == places))[starts]
    runs = torch.stack([starts, stops, first[starts], end[starts], slides[stops - 1], sees_all], dim=1)
    for start, stop, first_key, end_key, has_window, is_all in runs[is_plain].tolist():
        if end_key <= first_key:
            yield Piece(row, start, stop, 0, 0, Shape.NONE)
        elif is_all:
            yield Piece(row, start, stop, first_key, end_key, Shape.ALL)
        else:
            yield Piece(row, start, stop, start, stop, Shape.CAUSAL, window if has_window else 0)


def _pieces(row: int, first: Tensor, end: Tensor, window: int, band: int) -> Iterator[Piece]:
    def bands(start: int, stop: int) -> Iterator[Piece]:
        for low in range(start, stop, band):
            high = min(low + band, stop)
            yield Piece(row, low, high, int(first[low:high].min()), int(end[low:high].max()), Shape.BAND)

    covered = 0
    for piece in _plain_pieces(row, first, end, window):
        yield from bands(covered, piece.first_query)
        yield piece
        covered = piece.end_query
    yield from bands(covered, len(end))


def lay_out(ranges: Tensor, device: torch.device) -> Layout:
    """`ranges` is on the CPU."""
    is_causal = ranges[1] == torch.arange(1, ranges.shape[2] + 1, device="cpu")
    # No causal query sees more, so one window serves all pieces.
    window = int(((ranges[1] - ranges[0]) * is_causal).max())
    pieces = [
        piece
        for row, (first, end) in enumerate(zip(*ranges, strict=True))
        for piece in _pieces(row, first, end, window, band_queries(device))
    ]
    # Dynamo compiles again for a size of 1.
    table = torch.tensor([*pieces, Piece(0, 0, 0, 0, 0, Shape.NONE)], device="cpu")
    torch._dynamo.maybe_mark_dynamic(table, 0)
    return Layout(table, ranges.to(device, torch.int32).contiguous())
