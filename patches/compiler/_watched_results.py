"""Notice a write to a compiled result in whose memory a saved value lies."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

_MESSAGE = (
    "a result of compiled code has been modified by an inplace operation, and the backward needs the value "
    "that it held. Update it out of place, or clone() it first"
)


def _memory(value: Any) -> int | None:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return value.untyped_storage()._cdata if is_plain and torch._C._has_storage(value) else None


def _places_to_watch(saved: Sequence[Any], results: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    """Autograd itself watches a result that is saved as it is."""
    given, shared = {None, *map(_memory, inputs)}, set(map(_memory, saved))
    return [
        place
        for place, result in enumerate(results)
        if _memory(result) in shared - given and not any(result is value for value in saved)
    ]


class _Watch:
    """It keeps no memory alive."""

    def __init__(self, result: torch.Tensor) -> None:
        self.storage, self.result = StorageWeakRef(result.untyped_storage()), weakref.ref(result)
        self.layout, self.version = (result.shape, result.stride()), result._version
        self.counter = result.detach()
        self.counter.data = result.new_empty(0)

    def was_written(self) -> bool:
        updates = self.counter._version - self.version
        result = self.result() if updates == 1 else None
        # An op such as `squeeze_` counts as an update, but writes nothing.
        return updates > 0 and (result is None or (result.shape, result.stride()) == self.layout)


class WatchedResults:
    """Takes over the static methods of one graph's `CompiledFunction`."""

    def __init__(self, function: Any) -> None:
        self.function, self.stock_forward = function, function.forward
        self.places: list[int] | None = None
        function.forward = staticmethod(self._forward)

    def _forward(self, ctx: Any, *args: Any) -> Any:
        results = self.stock_forward(ctx, *args)
        if self.places is None:
            places = _places_to_watch(ctx.to_save or (), results, args)
            if places:
                self._check_backwards()
            self.places = places
        ctx.watches = [_Watch(results[place]) for place in self.places]
        return results

    def _check_backwards(self) -> None:
        function = self.function
        stock_backward, stock_key = function._backward_impl, function._compiled_autograd_key

        def backward(ctx: Any, all_args: list[Any]) -> Any:
            written = {watch.storage.cdata for watch in ctx.watches if watch.was_written()}
            # After a checkpoint or offloading, the backward gets other memory.
            places = [place for place, arg in enumerate(all_args) if written and _memory(arg) in written]
            gradients = stock_backward(ctx, all_args)
            if any(self._is_needed(ctx, place) for place in places):
                raise RuntimeError(_MESSAGE)
            return gradients

        def compiled_autograd_key(ctx: Any) -> Any:
            if any(watch.was_written() for watch in ctx.watches):
                raise RuntimeError(_MESSAGE)
            return stock_key(ctx)

        function._backward_impl = staticmethod(backward)
        function._compiled_autograd_key = staticmethod(compiled_autograd_key)

    def _is_needed(self, ctx: Any, place: int) -> bool:
        """`unused_output` knows if only results that got no gradient need this input of the backward."""
        unused = getattr(self.function, "unused_outputs", None)
        return unused is None or unused.needs_input(ctx, place)
