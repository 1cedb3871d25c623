"""Make a call of a block or of a mixer tile by tile, and join the results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compat.huggingface import _transformers
from compat.huggingface._deferred import Deferred
from compat.huggingface._forwards import Args, Kwargs
from compat.huggingface._recurrent.state import CannotSplit, StateCache, States, using
from compat.huggingface._recurrent.tiles import Tile, Tiling

# Of a function, and of a tile's tokens and states: the function's result.
Runner = Callable[[Callable[..., Any], Tensor, States], Any]


class _Stream:
    """Marks the place of the call's input, which only the tiles' checkpoints may hold."""


class OfTheWholeBatch:
    """Stands for a tensor that fits no tile, such as attention's mask. Code that uses it raises."""


class _Part(NamedTuple):
    """A tile's share of a result, token by token."""

    values: Tensor
    # Whether the result has one dimension for rows and tokens, as a router's logits have.
    is_flat: bool


def _is_part(value: Any) -> bool:
    return isinstance(value, _Part)


def _part(tile: Tile, value: Tensor) -> _Part:
    is_flat = value.shape[:2] != tile.rows.shape
    if is_flat and value.shape[:1] != (tile.rows.numel(),):
        raise CannotSplit(f"a result of shape {tuple(value.shape)} has no entry for each token")
    values = value if is_flat else value.flatten(0, 1)
    return _Part(values if tile.kept is None else values.index_select(0, tile.kept), is_flat)


def plainly(function: Callable[..., Any], tokens: Tensor, states: States) -> Any:
    return function(tokens, states)


class TiledCall:
    """`cache` is the name or the place of the argument by which `forward` takes a cache."""

    def __init__(
        self,
        forward: Callable[..., Any],
        inputs: tuple[Args, Kwargs],
        stream: Tensor,
        cache: str | int | None,
    ) -> None:
        self._forward, self._cache, self._shape = forward, cache, stream.shape[:2]
        args, kwargs = inputs
        # The tiles take the place of these.
        dropped = (*_transformers.PACKING_ARGUMENTS, *_transformers.CACHE_ARGUMENTS)
        kwargs = {name: value for name, value in kwargs.items() if name not in dropped}
        self._inputs = tree_map_only(Tensor, functools.partial(self._marked, stream), (args, kwargs))
        self._recorded = _transformers.recorded_inside_blocks()

    def _has_tokens(self, value: Tensor) -> bool:
        rows, length = self._shape
        return value.shape[:2] in ((rows, length), (1, length)) and not isinstance(value, Deferred)

    def _marked(self, stream: Tensor, value: Tensor) -> Any:
        if value is stream:
            return _Stream()
        return value if self._has_tokens(value) or self._shape[1] not in value.shape else OfTheWholeBatch()

    @property
    def signature(self) -> tuple[Any, ...]:
        """Calls that agree in it can be split alike."""
        return *self._inputs[1], *map(type, tree_leaves(self._inputs)), *self._recorded

    def on_tile(self, tile: Tile, tokens: Tensor, states: States) -> tuple[Any, States]:
        """Its parts of the result and of the recorded outputs, and the states for the next tile."""
        stream = tokens.unflatten(0, tile.rows.shape) if tile.spread is None else tokens[tile.spread]

        def of_the_tile(value: Any) -> Any:
            if isinstance(value, Tensor) and self._has_tokens(value):
                return value.expand(*self._shape, *value.shape[2:])[tile.rows, tile.columns]
            return stream if isinstance(value, _Stream) else value

        args, kwargs = tree_map(of_the_tile, self._inputs)
        cache = StateCache(states)
        # With no cache, a mixer may take a kernel that does more at once.
        given = cache if tile.takes_state or tile.gives_state else None
        if isinstance(self._cache, int):
            args = (*args[: self._cache], given, *args[self._cache + 1 :])
        elif self._cache:
            kwargs[self._cache] = given
        with _transformers.recording(self._recorded) as recorded, using(cache):
            result = self._forward(*args, **kwargs)
        parts = tree_map_only(Tensor, functools.partial(_part, tile), (result, recorded))
        return parts, cache.states if tile.gives_state else {}

    def __call__(self, tiling: Tiling, stream: Tensor, run: Runner = plainly) -> Any:
        tokens = stream.flatten(0, 1)
        if tiling.order is not None:
            tokens = _Reorder.apply(tokens, tiling.order, tiling.inverse)
        results, states = [], States()
        for tile, own in zip(tiling.tiles, tokens.split([each.tokens for each in tiling.tiles]), strict=True):
            parts, states = run(functools.partial(self.on_tile, tile), own, states)
            results.append(parts)
        result, recorded = tree_map(lambda *parts: self._joined(tiling, parts), *results, is_leaf=_is_part)
        _transformers.record(recorded)
        return result

    def _joined(self, tiling: Tiling, parts: Sequence[Any]) -> Any:
        if not _is_part(parts[0]):
            return parts[0]
        whole = torch.cat([each.values for each in parts]) if len(parts) > 1 else parts[0].values
        if tiling.order is not None:
            whole = _Reorder.apply(whole, tiling.inverse, tiling.order)
        return whole if parts[0].is_flat else whole.unflatten(0, self._shape)


class _Reorder(torch.autograd.Function):
    """`index_select`'s own backward adds with atomics, and an outer hook would offload its indices."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.orders = inverse, order
        return tokens.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _Reorder.apply(gradient, *ctx.orders), None, None
