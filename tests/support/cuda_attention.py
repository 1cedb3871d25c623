"""What torch's CUDA attention kernels compute, on the CPU, under their names and their own schemas.

A backward uses the result and the log-sum-exp that it is given, as the kernels do.
"""

import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _scores(query, key, scale, bias, sees):
    """Operands end in heads, tokens and features."""
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    return (query @ key.mT * scale + (0 if bias is None else bias)).masked_fill(~sees, -torch.inf)


def _state(given):
    """A kernel with dropout advances the generator, and returns what its backward needs to draw the same."""
    return torch.randint(2**31, ()) if given.dropout_p else None, None


def _dropout(given, state):
    """It gives the factors on the weights of one call, piece by piece."""
    if not given.dropout_p:
        return lambda weights: 1
    generator, kept = torch.Generator().manual_seed(int(state)), 1 - given.dropout_p
    return lambda weights: torch.empty_like(weights).bernoulli_(kept, generator=generator) / kept


def _forward(dropout, query, key, value, *pattern):
    scores = _scores(query, key, *pattern)
    lse = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
    value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
    return ((scores - lse[..., None]).exp() * dropout(scores)) @ value, lse


def _backward(dropout, gradient, query, key, value, result, lse, scale, *pattern):
    group, chances = (
        query.shape[-3] // key.shape[-3],
        (_scores(query, key, scale, *pattern) - lse[..., None]).exp(),
    )
    key, value = (each.repeat_interleave(group, dim=-3) for each in (key, value))
    kept = dropout(chances)
    of_scores = chances * (kept * (gradient @ value.mT) - (gradient * result).sum(-1, keepdim=True)) * scale
    by_head = (of_scores.mT @ query, (kept * chances).mT @ gradient)
    return of_scores @ key, *(each.unflatten(-3, (-1, group)).sum(-3) for each in by_head)


def _sees(queries, keys, is_causal, left=None, right=None):
    """Flash attention aligns the last query with the last key."""
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    right = 0 if is_causal else queries + keys if right is None else right
    return (ahead <= right) & (ahead >= -(queries + keys if left is None else left))


def _pattern(given, bias=None):
    queries, keys = given.query.shape[2], given.key.shape[2]
    assert queries == keys or not given.is_causal, "the kernels align such a mask differently"
    return given.scale, bias, _sees(queries, keys, given.is_causal)


def _segments(given):
    edges = torch.stack([given.cum_seq_q, given.cum_seq_k])
    assert edges.dtype == torch.int32
    assert edges[:, [0, -1]].tolist() == [[0, len(given.query)], [0, len(given.key)]]
    assert edges.diff().min() >= 0
    assert edges[0].diff().max() <= given.max_q > 1
    assert edges[1].diff().max() <= given.max_k
    for (first_query, first_key), (end_query, end_key) in itertools.pairwise(edges.T.tolist()):
        window = given.window_size_left, given.window_size_right
        sees = _sees(end_query - first_query, end_key - first_key, given.is_causal, *window)
        yield slice(first_query, end_query), slice(first_key, end_key), (given.scale, None, sees)


class References:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        schema = getattr(torch.ops.aten, name).default._schema.arguments

        def call(*args, **kwargs):
            places = [each.name for each in schema if not each.kwarg_only]
            given = dict(zip(places[: len(args)], args, strict=True)) | kwargs
            defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
            assert (defaults | given).keys() == {each.name for each in schema}
            return getattr(type(self), name.removeprefix("_scaled_dot_product").strip("_"))(
                self, SimpleNamespace(**defaults | given)
            )

        return call

    def flash_attention(self, given):
        self.calls.append("flash")
        dropout = _dropout(given, (state := _state(given))[0])
        return (
            *_forward(dropout, given.query, given.key, given.value, *_pattern(given)),
            *[None] * 4,
            *state,
            None,
        )

    def flash_attention_backward(self, given):
        operands = given.grad_out, given.query, given.key, given.value, given.out
        assert given.logsumexp.is_contiguous()
        dropout = _dropout(given, vars(given).get("rng_state", vars(given).get("philox_seed")))
        if given.cum_seq_q is None:
            return _backward(dropout, *operands, given.logsumexp, *_pattern(given))
        gradient, query, key, value, result = (each.transpose(0, 1) for each in operands)
        parts = [
            _backward(
                dropout,
                gradient[:, q],
                query[:, q],
                key[:, k],
                value[:, k],
                result[:, q],
                given.logsumexp[:, q],
                *pattern,
            )
            for q, k, pattern in _segments(given)
        ]
        return [torch.cat(each, dim=1).transpose(0, 1) for each in zip(*parts, strict=True)]

    def flash_attention_forward(self, given):
        self.calls.append("segments")
        query, key, value = (each.transpose(0, 1) for each in (given.query, given.key, given.value))
        dropout = _dropout(given, (state := _state(given))[0])
        parts = [
            _forward(dropout, query[:, q], key[:, k], value[:, k], *pattern)
            for q, k, pattern in _segments(given)
        ]
        result, lse = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
        return result.transpose(0, 1), lse, *state, None

    def cudnn_attention(self, given):
        self.calls.append("cudnn")
        assert given.compute_log_sumexp
        assert not given.dropout_p
        result, lse = _forward(
            _dropout(given, None), given.query, given.key, given.value, *_pattern(given, given.attn_bias)
        )
        return result, lse[..., None]

    def cudnn_attention_backward(self, given):
        operands = given.grad_out, given.query, given.key, given.value, given.out
        return _backward(
            _dropout(given, None), *operands, given.logsumexp.squeeze(3), *_pattern(given, given.attn_bias)
        )

    def efficient_attention(self, given):
        self.calls.append("efficient")
        assert given.query.shape[1] == given.key.shape[1], "it takes no grouped keys"
        assert given.attn_bias is None or given.attn_bias.stride(2) % 16 == 0 or given.query.shape[2] == 1
        dropout = _dropout(given, (state := _state(given))[0])
        result, lse = _forward(
            dropout, given.query, given.key, given.value, *_pattern(given, given.attn_bias)
        )
        return result, F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf), *state

    def efficient_attention_backward(self, given):
        operands = given.grad_out_, given.query, given.key, given.value, given.out
        assert given.logsumexp.shape[2] % 32 == 0
        lse = given.logsumexp[..., : given.query.shape[2]]
        return _backward(
            _dropout(given, given.philox_seed), *operands, lse, *_pattern(given, given.attn_bias)
        )
