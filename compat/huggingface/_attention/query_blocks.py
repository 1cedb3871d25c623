"""Run an attention that no fused kernel computes, with the scores of a few queries at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from compat.huggingface._attention.layout import Shape, entries_at_once, visible
from compat.huggingface._attention.problem import Problem
from compat.huggingface._attention.schedule import Tile, tiles_of
from compat.long_context._cost.workspaces import scores_in_a_block

_FEWEST_QUERIES = 16
_ALL = slice(None)


def _scores_at_once(query: Tensor) -> int:
    rows, heads, length = query.shape[:3]
    return scores_in_a_block(rows * heads * length**2, entries_at_once(query.device))


def _entries(problem: Problem, keys: int) -> int:
    """Of one query in one row. The gradient of a table can be wider than the scores."""
    widths = (problem.operands[place].shape[3] for place in problem.scores.tables)
    (query, key, _, operands), heads = problem[:4], problem.query.shape[1]
    is_fused = query.is_cuda and query.itemsize < 8 and problem.scores.is_sdpa and not problem.scores.dropout
    # That kernel has no scores, and this mask is the same for all heads.
    if is_fused and not any(each.is_floating_point() or each.shape[1] > 1 for each in operands):
        heads //= key.shape[1]
    return heads * max([keys, *widths])


def _split(tiles: Sequence[Tile], problem: Problem) -> list[Tile]:
    blocks = []
    for rows, queries, keys, shape in tiles:
        step = _scores_at_once(problem.query) // _entries(problem, keys.stop - keys.start)
        for low in range(queries.start, queries.stop, step := max(step, _FEWEST_QUERIES)):
            high = min(low + step, queries.stop)
            seen = slice(keys.start, high) if shape == Shape.CAUSAL else keys
            blocks.append(Tile(rows, slice(low, high), seen, shape))
    return blocks


def blind_blocks(problem: Problem) -> list[Tile]:
    """Of the queries that see no key, and still get a result."""
    if problem.scores.blind_queries_get_zeros:
        return []
    blind = [piece for piece in problem.pieces if piece.shape == Shape.NONE]
    keys = slice(0, problem.key.shape[2])
    return _split([tile._replace(keys=keys) for tile in tiles_of(blind, problem.query.device)], problem)


def all_blocks(problem: Problem) -> list[Tile]:
    query = problem.query
    rows, _, length = query.shape[:3]
    whole, at_once = slice(0, length), _scores_at_once(query) // (length * _entries(problem, length))
    if at_once > 1 or not problem.scores.skips_hidden_keys:
        groups = (slice(row, row + max(at_once, 1)) for row in range(0, rows, max(at_once, 1)))
        return _split([Tile(group, whole, whole, Shape.BAND) for group in groups], problem)
    seeing = [tile for tile in tiles_of(problem.pieces, query.device) if tile.shape != Shape.NONE]
    return _split(seeing, problem) + blind_blocks(problem)


def _places(problem: Problem, block: Tile) -> Iterator[tuple[slice, ...]]:
    """Where the block lies in the query, the key, the value and each other operand."""
    yield block.rows, _ALL, block.queries
    yield from [(block.rows, _ALL, block.keys)] * 2
    for place, operand in enumerate(problem.operands):
        keys = _ALL if place in problem.scores.tables else block.keys
        parts = zip(operand.shape, (block.rows, _ALL, block.queries, keys), strict=True)
        yield tuple(part if size > 1 else _ALL for size, part in parts)


def _with_sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """CUDA's kernel for a mask takes no grouped keys, so a group's heads pass for more queries."""
    (rows, heads, count), groups = query.shape[:3], key.shape[1]
    if mask is not None and groups < heads:
        mask = mask.expand(-1, heads if mask.shape[1] > 1 else heads // groups, count, -1)
        mask = mask.reshape(len(mask), -1, heads // groups * count, mask.shape[3])
    by_group = query.reshape(rows, groups, -1, query.shape[3])
    return F.scaled_dot_product_attention(by_group, key, value, mask, scale=scale).reshape(
        rows, heads, count, -1
    )


def _attend(problem: Problem, block: Tile, parts: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    (query, key, value, *operands), described = parts, problem.scores
    sees = visible(problem.ranges, *block[:3])
    if described.is_sdpa and not described.dropout and not any(each.requires_grad for each in operands):
        return _with_sdpa(query, key, value, *described.for_sdpa(operands, sees))
    dtype, by_group = getattr(torch, described.dtype), (*key.shape[:2], -1)
    scores = query.to(dtype).reshape(*by_group, query.shape[3]) @ key.to(dtype).mT
    scores = described.changed(scores.view(*query.shape[:3], -1), operands, sees)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if described.has_sinks:
        scores = torch.cat([scores, operands[-1].expand(*query.shape[:3], 1)], -1)
    # As in torch's attention, a query whose scores are all minus infinity gets zeros.
    may_lack_keys = described.blind_queries_get_zeros or not described.skips_hidden_keys
    weights = torch._safe_softmax(scores, -1) if may_lack_keys else scores.softmax(-1)
    del scores
    weights = weights[..., : key.shape[2]]
    if described.dropout:
        kept = 1 - described.dropout
        weights = weights * torch.empty_like(weights).bernoulli_(kept, generator=generator).div_(kept or 1)
    weights = weights.to(value.dtype).reshape(*by_group, key.shape[2])
    return (weights @ value).view(*query.shape[:3], -1)


def _generator(problem: Problem) -> torch.Generator:
    return torch.Generator(problem.query.device).manual_seed(problem.seed)


def forward(problem: Problem, blocks: Sequence[Tile], result: Tensor) -> None:
    """It writes the results of these blocks."""
    tensors, generator = (*problem[:3], *problem.operands), _generator(problem)
    for block in blocks:
        parts = [each[place] for each, place in zip(tensors, _places(problem, block), strict=True)]
        result[block.rows, :, block.queries] = _attend(problem, block, parts, generator)


def backward(
    problem: Problem, blocks: Sequence[Tile], gradient: Tensor, totals: Sequence[Tensor | None]
) -> None:
    """It adds to `totals`, which are for the query, the key, the value and each other operand."""
    tensors, generator = (*problem[:3], *problem.operands), _generator(problem)
    for block in blocks:
        places = list(_places(problem, block))
        parts = [each[place].detach() for each, place in zip(tensors, places, strict=True)]
        wanted = [
            (part.requires_grad_(), total[place])
            for part, total, place in zip(parts, totals, places, strict=True)
            if total is not None
        ]
        with torch.enable_grad():
            result = _attend(problem, block, parts, generator)
        leaves, sums = zip(*wanted, strict=True)
        terms = torch.autograd.grad(result, leaves, gradient[block.rows, :, block.queries])
        for total, term in zip(sums, terms, strict=True):
            total.add_(term)
