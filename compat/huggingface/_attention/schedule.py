"""Group the pieces of a layout into as few calls as its kernel allows."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from compat._engine.versions import torch_matches
from compat.huggingface._attention.kernels import Kernel, Segments
from compat.huggingface._attention.layout import SHORTEST_PIECE, Piece, Shape, band_queries, entries_at_once

# One row with its padding.
_FEW_PIECES = 2
# Flash attention's backward pads its fp32 sums by this many tokens for each segment.
_SEGMENT_PADDING = 128
_MOST_SEGMENTS = 2**16 - 1
# Earlier releases, and ROCm, lay out the log-sum-exp of segments by sequence.
_HAS_SEGMENTS = torch_matches(">=2.7") and not torch.version.hip


class Tile(NamedTuple):
    """A call on a rectangle of the mask."""

    rows: slice
    queries: slice
    keys: slice
    shape: int


class Schedule(NamedTuple):
    """Segments give zeros to the queries that are not theirs. Tiles overwrite them."""

    segments: Sequence[Segments]
    tiles: Sequence[Tile]
    # cuDNN builds a kernel for each new size, which only a few large calls repay.
    has_few_sizes: bool = False


def _without_windows(pieces: Iterable[Piece], band: int) -> Iterator[Piece]:
    for piece in pieces:
        if not piece.window:
            yield piece
            continue
        filled = piece.first_query + piece.window
        yield piece._replace(end_query=filled, end_key=filled, window=0)
        for low in range(filled, piece.end_query, band):
            high = min(low + band, piece.end_query)
            yield Piece(piece.row, low, high, low + 1 - piece.window, high, Shape.BAND)


def _short_ones_joined(pieces: Iterable[Piece], band: int) -> list[Piece]:
    joined: list[Piece] = []
    is_open = False
    for piece in pieces:
        is_short = piece.shape != Shape.NONE and piece.end_query - piece.first_query < SHORTEST_PIECE
        last = joined[-1] if is_open else None
        follows = last and (last.row, last.end_query) == (piece.row, piece.first_query)
        if is_short and last and follows and piece.end_query - last.first_query <= band:
            keys = min(last.first_key, piece.first_key), max(last.end_key, piece.end_key)
            joined[-1] = Piece(piece.row, last.first_query, piece.end_query, *keys, Shape.BAND)
        else:
            joined.append(piece)
        is_open = is_short
    return joined


def tiles_of(pieces: Iterable[Piece], device: torch.device) -> list[Tile]:
    band = band_queries(device)
    return [
        Tile(slice(row, row + 1), slice(first_query, end_query), slice(first_key, end_key), shape)
        for row, first_query, end_query, first_key, end_key, shape, _ in _short_ones_joined(
            _without_windows(pieces, band), band
        )
    ]


def _edges(pieces: Sequence[Piece], rows: int, length: int) -> list[tuple[int, int]]:
    """Segments cover all queries and all keys. What lies between two pieces is paired with nothing."""
    edges = [(0, 0)]

    def skip_to(query: int, key: int) -> None:
        while edges[-1][0] < query:
            edges.append((min(edges[-1][0] + length, query), edges[-1][1]))
        while edges[-1][1] < key:
            edges.append((query, min(edges[-1][1] + length, key)))

    for piece in pieces:
        offset = piece.row * length
        skip_to(offset + piece.first_query, offset + piece.first_key)
        edges.append((offset + piece.end_query, offset + piece.end_key))
    skip_to(rows * length, rows * length)
    return edges


def _with_keys_apart(pieces: Iterable[Piece]) -> list[Piece]:
    """Two segments cannot share a key."""
    chosen: list[Piece] = []
    for piece in pieces:
        if not chosen or (chosen[-1].row, chosen[-1].end_key) <= (piece.row, piece.first_key):
            chosen.append(piece)
    return chosen


def _in_segments(pieces: Sequence[Piece], rows: int, length: int, device: torch.device) -> Schedule | None:
    """One call for the causal pieces, and one for the padding after them."""
    calls, taken = [], set()
    for shape in (Shape.CAUSAL, Shape.ALL):
        chosen = _with_keys_apart(piece for piece in pieces if piece.shape == shape)
        # A call's workspace is for all tokens, however few its segments have.
        if len(chosen) <= (0 if shape == Shape.CAUSAL else 1):
            continue
        edges = torch.tensor(_edges(chosen, rows, length), dtype=torch.int32, device="cpu").T.contiguous()
        if edges.shape[1] > min(max(4 * rows * length, 2**16) // _SEGMENT_PADDING, _MOST_SEGMENTS):
            return None
        sizes = edges.diff()
        has_keys = (sizes[1] > 0).repeat_interleave(sizes[0]).to(device)
        # For a single query the kernel takes a shortcut that needs one in each segment.
        most_queries, most_keys = sizes.amax(1).clamp(min=2).tolist()
        of_queries, of_keys = edges.to(device)
        window = max(piece.window for piece in chosen)
        calls.append(
            Segments(of_queries, of_keys, most_queries, most_keys, shape == Shape.CAUSAL, window, has_keys)
        )
        taken.update(chosen)
    rest = (piece for piece in pieces if piece not in taken and piece.shape != Shape.NONE)
    return Schedule(calls, tiles_of(rest, device)) if calls else None


@functools.lru_cache(maxsize=8)
def schedule(
    pieces: tuple[Piece, ...], rows: int, length: int, kernel: Kernel, device: torch.device
) -> Schedule:
    """Cached, so that a step's layers copy their edges to the device once."""
    tiles = tiles_of(pieces, device)
    calls = sum(tile.shape != Shape.NONE for tile in tiles)
    if calls <= _FEW_PIECES and not any(piece.window for piece in pieces):
        return Schedule((), tiles, has_few_sizes=True)
    if kernel is Kernel.FLASH and _HAS_SEGMENTS and (together := _in_segments(pieces, rows, length, device)):
        return together
    rows_at_once = entries_at_once(device) // length**2
    if kernel is Kernel.EFFICIENT and rows_at_once and calls > _FEW_PIECES * -(-rows // rows_at_once):
        # Short rows run as in stock, with their whole mask.
        groups = (slice(row, row + rows_at_once) for row in range(0, rows, rows_at_once))
        tiles = [Tile(group, slice(0, length), slice(0, length), Shape.BAND) for group in groups]
    return Schedule((), tiles)
