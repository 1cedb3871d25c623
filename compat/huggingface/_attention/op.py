"""The op `compat::attention`, which runs the pieces of a `Layout`."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat.huggingface._attention import kernels
from compat.huggingface._attention.kernels import Call, Kernel
from compat.huggingface._attention.layout import Layout, Piece, Shape
from compat.huggingface._attention.schedule import Schedule, Tile, schedule

# CUDA's kernels want a multiple of this many features.
_FEATURES = 8


def _token_major(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    rows, heads, tokens, features = like.shape
    return like.new_empty(rows, tokens, heads, features, dtype=dtype).transpose(1, 2)


def _bias(tile: Tile, ranges: Tensor, query: Tensor) -> Tensor:
    first, end = ranges[:, tile.rows, None, tile.queries, None]
    count = tile.keys.stop - tile.keys.start
    keys = torch.arange(tile.keys.start, tile.keys.stop + -count % kernels.ALIGNMENT, device=query.device)
    is_hidden = (keys < first).logical_or_(keys >= end)
    bias = query.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
    return bias[..., :count].expand(-1, query.shape[1], -1, -1)


def _prepare(operands: list[Tensor], pieces: Tensor, scale: float) -> tuple[Call, Schedule]:
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in operands)
    whole, table = Call(query, key, value, None, False, scale), tuple(map(Piece._make, pieces[:-1].tolist()))
    return whole, schedule(table, len(query), query.shape[2], kernels.kernel_for(whole), query.device)


def _tiled(
    whole: Call, planned: Schedule, ranges: Tensor
) -> Iterator[tuple[Any, Any, tuple[Kernel, Call] | None]]:
    """For each tile, where its queries and its keys are, and the kernel's call if they see any."""
    for tile in planned.tiles:
        queries, keys = ((tile.rows, slice(None), part) for part in (tile.queries, tile.keys))
        if tile.shape == Shape.NONE:
            yield queries, keys, None
            continue
        bias = _bias(tile, ranges, whole.query) if tile.shape == Shape.BAND else None
        operands = whole.query[queries], whole.key[keys], whole.value[keys]
        call = Call(*operands, bias, tile.shape == Shape.CAUSAL, whole.scale)
        yield queries, keys, (kernels.kernel_for(call, allow_cudnn=planned.has_few_sizes), call)


def _allocate_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, heads, tokens = query.shape[:3]
    lse = query.new_empty(heads, rows, tokens, dtype=torch.promote_types(query.dtype, torch.float32))
    return _token_major(query), lse.transpose(0, 1)


@torch.library.custom_op("compat::attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, pieces: Tensor, ranges: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    whole, planned = _prepare([query, key, value], pieces, scale)
    result, lse = (
        kernels.forward_segments(planned.segments[0], whole) if planned.segments else _allocate_results(query)
    )
    for segments in planned.segments[1:]:
        more, their_lse = kernels.forward_segments(segments, whole)
        result.add_(more)
        torch.where(segments.has_keys.view(len(query), 1, -1), their_lse, lse, out=lse)
    for queries, _, call in _tiled(whole, planned, ranges):
        result[queries], lse[queries] = kernels.forward(*call) if call else (0, 0)
    return result, lse


@torch.library.custom_op("compat::attention_backward", mutates_args=())
def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    lse: Tensor,
    pieces: Tensor,
    ranges: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, result = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (gradient, result))
    whole, planned = _prepare([query, key, value], pieces, scale)
    # Many bands can share a key, and half precision would round at each.
    has_many_terms = sum(tile.shape == Shape.BAND for tile in planned.tiles) > len(query)
    total_dtype = lse.dtype if has_many_terms else key.dtype
    if planned.segments:
        totals = kernels.backward_segments(planned.segments[0], whole, gradient, result, lse)
        for segments in planned.segments[1:]:
            torch._foreach_add_(totals, kernels.backward_segments(segments, whole, gradient, result, lse))
        of_query, of_key, of_value = (
            totals.pop(0),
            totals.pop(0).to(total_dtype),
            totals.pop().to(total_dtype),
        )
    else:
        of_query = _token_major(query)
        of_key, of_value = (_token_major(each, total_dtype).zero_() for each in (key, value))
    for queries, keys, call in _tiled(whole, planned, ranges):
        if call is None:
            of_query[queries] = 0
            continue
        of_query[queries], *parts = kernels.backward(*call, gradient[queries], result[queries], lse[queries])
        of_key[keys].add_(parts.pop(0))
        of_value[keys].add_(parts.pop())
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, pieces, ranges, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, pieces, ranges)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attention_backward(gradient, *ctx.saved_tensors, ctx.scale), None, None, None


_attention.register_fake(_allocate_results)
_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_fake(lambda _, *saved: tuple(map(_token_major, saved[:3])))


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None) -> Tensor:
    """As `scaled_dot_product_attention` with the mask that `layout` stands for, and grouped keys."""
    device, operands = query.device.type, [query, key, value]
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        operands = [each.to(torch.get_autocast_dtype(device)) for each in operands]
    widest = max(query.shape[-1], value.shape[-1])
    widest += -widest % _FEATURES
    padded = [
        each if each.shape[-1] == widest else F.pad(each, (0, widest - each.shape[-1])) for each in operands
    ]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return torch.ops.compat.attention(*padded, layout.pieces, layout.ranges, scale)[0][..., : value.shape[-1]]
