"""A loop over chunks as plain data. It travels inside the compiled graph, so a disk cache holds all of it.

A program holds no size that varies between calls. Such a size is a polynomial of variables: number 0 is the
length of the chunk, and the others are the graph's symbols, which each call of the loop passes.
"""

import base64
import functools
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

CHUNK_LENGTH = 0


class Term(NamedTuple):
    coefficient: int
    variables: tuple[int, ...] = ()


class Size(NamedTuple):
    terms: tuple[Term, ...]

    def of(self, variables: Sequence[Any]) -> Any:
        """The variables may be ints, SymInts or FX proxies."""
        total: Any = None
        for product, indices in self.terms:
            for index in indices:
                product = product * variables[index]
            total = product if total is None else total + product
        return total


class Value(NamedTuple):
    """The inputs are numbered first, and then the steps."""

    number: int


class Constant(NamedTuple):
    """A dtype, a layout or a memory format, by its name in `torch`."""

    name: str

    @classmethod
    def of(cls, constant: torch.dtype | torch.layout | torch.memory_format) -> "Constant":
        return cls(str(constant).removeprefix("torch."))

    @property
    def value(self) -> Any:
        return getattr(torch, self.name)


class Device(NamedTuple):
    name: str


Argument = Value | Size | Constant | Device | int | float | str | tuple["Argument", ...] | None


class Step(NamedTuple):
    # As in `torch.ops`, or "getitem".
    op: str
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...] = ()


class Window(NamedTuple):
    """Dimension `dim` has `outer * tokens * inner` entries, less the first `lead` and last `trail` tokens."""

    dim: int
    outer: Size
    inner: Size
    lead: int = 0
    trail: int = 0


class Input(NamedTuple):
    shape: tuple[Size, ...]
    # The body gets the window's dimension as three, cut to the chunk unless the sequence lacks tokens.
    window: Window | None


class Output(NamedTuple):
    """A full-size result. With a window it is filled chunk by chunk; without, the chunks are summed."""

    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: Constant
    device: Device
    window: Window | None
    # Places among the body's results. Two are the factors of a product, which is accumulated in place.
    terms: tuple[int, ...]

    def allocate(self, variables: Sequence[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        shape, stride = ([size.of(variables) for size in sizes] for sizes in (self.shape, self.stride))
        return torch.empty_strided(shape, stride, dtype=dtype or self.dtype.value, device=self.device.name)


class Program(NamedTuple):
    tokens: Size
    inputs: tuple[Input, ...]
    # Whether the last input is not the graph's but the position of each token.
    takes_positions: bool
    steps: tuple[Step, ...]
    results: tuple[Value, ...]
    outputs: tuple[Output, ...]
    # Chunks are a multiple of this many tokens.
    multiple: int
    use_inductor: bool


_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Term, Size, Value, Constant, Device, Step, Window, Input, Output, Program)
}


def _to_json(item: Any) -> Any:
    if not isinstance(item, tuple):
        return item
    return {type(item).__name__: [_to_json(part) for part in item]}


def _from_json(tagged: dict[str, list[Any]]) -> Any:
    ((name, parts),) = tagged.items()
    return tuple(parts) if name == "tuple" else _TYPES[name](*parts)


def encode(program: Program) -> str:
    return base64.b64encode(zlib.compress(json.dumps(_to_json(program)).encode())).decode()


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Program:
    program: Program = json.loads(zlib.decompress(base64.b64decode(text)), object_hook=_from_json)
    return program
