"""Keep packed documents apart in mixers, by giving each a row of its own."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compat.huggingface import _foreign, _transformers
from compat.huggingface._attention.documents import Documents
from compat.huggingface._forwards import Args, Forward, Kwargs, stream_of
from compat.huggingface._recurrent import tiles
from compat.huggingface._recurrent.tiled_call import TiledCall
from compat.huggingface._structure import has_convolution

# The decoder hands it to each block, so a checkpoint of other people's around a block keeps it too.
ARGUMENT = "compat_sequences"


@dataclass(frozen=True)
class Sequences:
    """The stretches of a batch that share no state."""

    shape: tuple[int, ...]
    # Counted through all rows.
    starts: tuple[int, ...]

    @classmethod
    def of_rows(cls, rows: int, length: int) -> "Sequences":
        return cls((rows, length), tuple(range(0, rows * length, length)))

    @classmethod
    def of_documents(cls, documents: Documents) -> "Sequences":
        """Padding on the left is a sequence too, since a mixer may be given no mask."""
        first, _, is_token = documents
        starts = (first == torch.arange(first.shape[1], device="cpu")) | (
            is_token & (is_token.cumsum(1) == 1)
        )
        return cls(tuple(first.shape), tuple(starts.flatten().nonzero()[:, 0].tolist()))

    def cut(self, most: int | None, device: torch.device) -> tiles.Tiling:
        return tiles.cut(self.starts, *self.shape, most, device)


_apart: ContextVar[Sequences | None] = ContextVar("sequences", default=None)


def cache_name(module: nn.Module) -> str | None:
    """The argument by which it takes a cache."""
    names = inspect.signature(type(module).forward).parameters
    return next((name for name in _transformers.CACHE_ARGUMENTS if name in names), None)


def _mixers(module: nn.Module) -> Iterator[nn.Module | None]:
    """Around each convolution, the nearest module that takes a cache. `None` for one that has none."""
    for child in filter(has_convolution, module.children()):
        inner = [None] if isinstance(child, nn.Conv1d) else list(_mixers(child))
        yield from [child] if None in inner and cache_name(child) else inner


def _has_documents(*_: Any) -> bool:
    return not torch.compiler.is_dynamo_compiling() and _apart.get() is not None


@contextlib.contextmanager
def _keeping_apart(sequences: Sequences | None) -> Iterator[None]:
    token = _apart.set(sequences)
    try:
        yield
    finally:
        _apart.reset(token)


def _run_mixer(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
    mixer, sequences, stream = forward.module, _apart.get(), stream_of(args, kwargs)
    assert sequences
    if stream is None or stream.shape[:2] != sequences.shape:
        raise ValueError(f"{type(mixer).__name__} cannot keep packed documents apart: give each its own row")
    name = cache_name(mixer)
    assert name
    place = list(inspect.signature(type(mixer).forward).parameters).index(name) - 1
    # Ranks have different documents, and must gather a weight equally often.
    most = None if any(_foreign.hooks_inside(mixer)) else stream.shape[:2].numel()
    with _keeping_apart(None):
        if (args[place] if place < len(args) else kwargs.get(name)) is not None:
            with torch.no_grad():  # for the cache, from which generating may go on
                forward.original()(*args, **kwargs)
        args = tuple(None if index == place else each for index, each in enumerate(args))
        return TiledCall(forward.original(), (args, kwargs), stream, name)(
            sequences.cut(most, stream.device), stream
        )


class Mixers:
    """Those of one block."""

    def __init__(self, block: nn.Module) -> None:
        found = list(_mixers(block))
        self.are_all_known = bool(found) and None not in found
        self._forwards = [Forward(each, _run_mixer, _has_documents) for each in found if each is not None]

    def run_apart(
        self, sequences: Sequences, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the block's `forward`."""
        for each in self._forwards:
            each.put_back()
        with _keeping_apart(sequences):
            return forward(*args, **kwargs)

    def remove(self) -> None:
        for each in self._forwards:
            each.remove()
