"""The op `compat::chunk_loop`, which runs a `Program`. The code behind it is loaded at its first call."""

import functools
from typing import Any

import torch
from torch import Tensor


def _run(
    inputs: list[Tensor], symbols: list[int], least: int, count: int, entries: int, text: str
) -> list[Tensor]:
    from compat.long_context._chunk import runtime

    return runtime.run(text, inputs, symbols, runtime.ChunkSize(least, count, entries))


def _allocate(
    inputs: list[Tensor], symbols: list[Any], least: int, count: int, entries: int, text: str
) -> list[Tensor]:
    from compat.long_context._chunk.program import decode

    return [output.allocate([None, *symbols]) for output in decode(text).outputs]


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("compat", "FRAGMENT")
    # Any strides will do. Asked for exact ones, Inductor can pass a view that assumes the padded ones.
    library.define(
        "chunk_loop(Tensor[] inputs, SymInt[] symbols, int least, int count, int entries, str program)"
        " -> Tensor[]",
        tags=(torch.Tag.flexible_layout,),
    )
    library.impl("chunk_loop", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("compat::chunk_loop", _allocate, lib=library)
    return library


def chunk_loop() -> Any:
    """The op, registered on first use."""
    _library()
    return torch.ops.compat.chunk_loop.default
