"""Cut the sequences of a batch into tiles: a long one into segments, and short ones side by side."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Scans work on this many tokens at a time, and pad a last group.
_ALIGNMENT = 64
# No sequence is padded by more than this share of its tile's length, or else than `_ALIGNMENT`.
_MOST_PADDING = 0.25


class Span(NamedTuple):
    """Of tokens, which are counted through all rows."""

    start: int
    length: int


class Tile(NamedTuple):
    """A batch of its own. A short row repeats its last token, which no causal mixer lets the others see."""

    # The tile's rows by its length: where each entry is in the whole batch.
    rows: Tensor
    columns: Tensor
    tokens: int
    # None if no row is short. Else the token for each entry, and the entry for each token.
    spread: Tensor | None = None
    kept: Tensor | None = None
    takes_state: bool = False
    gives_state: bool = False


class Tiling(NamedTuple):
    tiles: Sequence[Tile]
    # None if the tiles have the tokens in the batch's order. Else that order, and its inverse.
    order: Tensor | None
    inverse: Tensor | None


def segments_of(span: Span, most: int) -> list[Span]:
    """None has a single token, for which a mixer would take its kernel for generating."""
    size = -(-span.length // -(-span.length // most))
    size = max(size + -size % _ALIGNMENT if most >= _ALIGNMENT else size, 2)
    starts = list(range(0, max(span.length - 1, 1), size))
    return [Span(span.start + low, high - low) for low, high in itertools.pairwise([*starts, span.length])]


def _side_by_side(spans: Sequence[Span], most: int) -> Iterator[list[Span]]:
    """`spans` are the longest first."""
    group: list[Span] = []
    for span in spans:
        if group:
            longest = group[0].length
            is_alike = longest - span.length <= max(_MOST_PADDING * longest, _ALIGNMENT)
            if not is_alike or (len(group) + 1) * longest > most:
                yield group
                group = []
        group.append(span)
    if group:
        yield group


def _tiling(groups: Sequence[tuple[list[Span], bool, bool]], length: int, device: torch.device) -> Tiling:
    tiles, order = [], []
    for spans, takes_state, gives_state in groups:
        starts, lengths = torch.tensor(spans, device="cpu").T[..., None]
        steps = torch.arange(int(lengths.max()), device="cpu")
        is_token, within = steps < lengths, torch.minimum(steps, lengths - 1)
        places, spread, kept = starts + within, None, None
        if not is_token.all():
            spread = (lengths.cumsum(0) - lengths + within).to(device)
            kept = is_token.flatten().nonzero()[:, 0].to(device)
        order.append(places[is_token])
        rows, columns = torch.stack([places // length, places % length]).to(device)
        tiles.append(Tile(rows, columns, len(order[-1]), spread, kept, takes_state, gives_state))
    tokens = torch.cat(order)
    if (tokens.diff() == 1).all():
        return Tiling(tiles, None, None)
    return Tiling(tiles, tokens.to(device), tokens.argsort().to(device))


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def cut(starts: tuple[int, ...], rows: int, length: int, most: int | None, device: torch.device) -> Tiling:
    """`starts` are those of the sequences. A tile has about `most` entries, and for `None` there is one.

    It is cached, so that a step's layers copy the indices to the device once.
    """
    spans = [Span(low, high - low) for low, high in itertools.pairwise([*starts, rows * length])]
    if most is None:
        return _tiling([(spans, False, False)], length, device)
    spans.sort(key=lambda span: -span.length)
    groups = []
    for span in spans:
        if span.length > most:
            segments = segments_of(span, most)
            groups += [([each], each != segments[0], each != segments[-1]) for each in segments]
    short = [span for span in spans if span.length <= most]
    return _tiling([*groups, *((each, False, False) for each in _side_by_side(short, most))], length, device)
