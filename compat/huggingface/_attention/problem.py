"""The operands of one call of our attention, as both of its implementations take them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compat.huggingface._attention.layout import Piece
from compat.huggingface._attention.scores import Scores


class Problem(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    operands: Sequence[Tensor]
    pieces: tuple[Piece, ...]
    ranges: Tensor
    scores: Scores
    # Of dropout.
    seed: int


def token_major(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    rows, heads, tokens, features = like.shape
    return like.new_empty(rows, tokens, heads, features, dtype=dtype).transpose(1, 2)


def empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The result and its log-sum-exp."""
    rows, heads, tokens = query.shape[:3]
    lse = query.new_empty(heads, rows, tokens, dtype=torch.promote_types(query.dtype, torch.float32))
    return value.new_empty(rows, tokens, heads, value.shape[3]).transpose(1, 2), lse.transpose(0, 1)
