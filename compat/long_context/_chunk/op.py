"""The op `compat::chunk_loop`, which runs a `Program`. The code behind it is loaded at its first call."""

import functools
from typing import Any

import torch
from torch import Tensor


def _run(inputs: list[Tensor], symbols: list[int], *size_and_text: Any) -> list[Tensor]:
    from compat.long_context._chunk import runtime

    *size, text = size_and_text
    return runtime.run(text, inputs, symbols, runtime.ChunkSize(*size))


def _allocate(inputs: list[Tensor], symbols: list[Any], *size_and_text: Any) -> list[Tensor]:
    from compat.long_context._chunk.program import decode

    return [output.allocate([None, *symbols]) for output in decode(size_and_text[-1]).outputs]


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("compat", "FRAGMENT")
    # Any strides will do. Asked for exact ones, Inductor can pass a view that assumes the padded ones.
    library.define(
        "chunk_loop(Tensor[] inputs, SymInt[] symbols, int least, int count, int entries, bool may_be_whole,"
        " str program) -> Tensor[]",
        tags=(torch.Tag.flexible_layout,),
    )
    library.impl("chunk_loop", _run, "CompositeExplicitAutograd")
    torch.library.register_fake("compat::chunk_loop", _allocate, lib=library)
    return library


def chunk_loop() -> Any:
    """The op, registered on first use."""
    _library()
    return torch.ops.compat.chunk_loop.default
