"""The op `compat::attention`, which runs the pieces of a `Layout` one after the other."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compat.huggingface._attention import kernels
from compat.huggingface._attention.layout import Layout, Piece, Shape

# CUDA's kernels want a multiple of this many features.
_FEATURES = 8


def _token_major(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    rows, heads, tokens, features = like.shape
    return like.new_empty(rows, tokens, heads, features, dtype=dtype).transpose(1, 2)


def _bias(piece: Piece, ranges: Tensor, query: Tensor) -> Tensor:
    first, end = ranges[:, piece.row, piece.first_query : piece.end_query, None]
    count = piece.end_key - piece.first_key
    keys = torch.arange(piece.first_key, piece.end_key + -count % kernels.ALIGNMENT, device=query.device)
    bias = query.new_zeros(len(first), len(keys)).masked_fill_((keys < first) | (keys >= end), -torch.inf)
    return bias[:, :count].expand(1, query.shape[1], -1, -1)


def _calls(
    operands: list[Tensor], pieces: Tensor, ranges: Tensor, scale: float
) -> Iterator[tuple[Any, Any, kernels.Call | None]]:
    """For each piece, where its queries and its keys are, and the kernel's call if they see any."""
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in operands)
    for piece in map(Piece._make, pieces.tolist()):
        row = slice(piece.row, piece.row + 1)
        queries = (row, slice(None), slice(piece.first_query, piece.end_query))
        keys = (row, slice(None), slice(piece.first_key, piece.end_key))
        bias = _bias(piece, ranges, query) if piece.shape == Shape.BAND else None
        call = kernels.Call(query[queries], key[keys], value[keys], bias, piece.shape == Shape.CAUSAL, scale)
        yield queries, keys, None if piece.shape == Shape.NONE else call


def _allocate_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    exact = torch.promote_types(query.dtype, torch.float32)
    return _token_major(query), query.new_empty(query.shape[:3], dtype=exact)


@torch.library.custom_op("compat::attention", mutates_args=())
def _attention(
    query: Tensor, key: Tensor, value: Tensor, pieces: Tensor, ranges: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    result, lse = _allocate_results(query)
    for queries, _, call in _calls([query, key, value], pieces, ranges, scale):
        result[queries], lse[queries] = kernels.forward(call) if call else (0, 0)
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
    # Many bands can share a key, and half precision would round at each.
    has_many_terms = sum(line[-1] == Shape.BAND for line in pieces.tolist()) > len(query)
    total_dtype = lse.dtype if has_many_terms else key.dtype
    of_query = _token_major(query)
    of_key, of_value = (_token_major(each, total_dtype).zero_() for each in (key, value))
    for queries, keys, call in _calls([query, key, value], pieces, ranges, scale):
        if call is None:
            of_query[queries] = 0
            continue
        of_query[queries], *parts = kernels.backward(call, gradient[queries], result[queries], lse[queries])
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
