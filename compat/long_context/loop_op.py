"""The op `compat::chunk_loop`, which runs a `Program`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compat.long_context.axes import Axis
from compat.long_context.loop_program import Output, Program

# A half-precision product is added to its fp32 total in tiles of this many entries, to bound the scratch.
TILE = 2**22

_decode = functools.cache(Program.decode)
_bodies: dict[Any, Callable[..., Sequence[Tensor]]] = {}


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _window(tensor: Tensor, axis: Axis, tokens: int, start: int, length: int) -> Tensor:
    return tensor.unflatten(axis.dim, (axis.outer, tokens, axis.inner)).narrow(axis.dim + 1, start, length)


def _body(text: str, length: int, inputs: list[Any]) -> Callable[..., Sequence[Tensor]]:
    """Equal blocks have equal programs, so they share what is compiled."""
    key = (text, length, *((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs))
    if key not in _bodies:
        program = _decode(text)
        graph = program.body(length)
        # The graph around the loop may be captured as a CUDA graph, and captures cannot nest.
        options = {"triton.cudagraphs": False}
        _bodies[key] = torch._inductor.compile(graph, inputs, options) if program.use_inductor else graph
    return _bodies[key]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    rows = max(TILE // total.shape[1], 1)
    for total_rows, left_rows in zip(total.split(rows), left.split(rows), strict=True):
        total_rows.add_(left_rows @ right)


def _run_chunk(text: str, inputs: list[Tensor], totals: list[Tensor], start: int) -> None:
    program = _decode(text)
    length = min(program.chunk, program.tokens - start)
    chunks = [
        _window(tensor, axis, program.tokens, start, length).flatten(axis.dim, axis.dim + 2)
        if axis
        else tensor
        for tensor, axis in zip(inputs, program.inputs, strict=True)
    ]
    results = _body(text, length, chunks)(*chunks)
    for total, output in zip(totals, program.outputs, strict=True):
        terms = [results[index] for index in output.terms]
        if output.axis:
            window = _window(total, output.axis, program.tokens, start, length)
            window.copy_(terms[0].reshape(window.shape))
        elif len(terms) == 2:
            _add_product(total, *terms)
        else:
            total.add_(terms[0])


def _start_total(output: Output) -> Tensor:
    if output.axis:
        return output.allocate()
    return output.allocate(accumulator_dtype(getattr(torch, output.dtype))).zero_()


def _run(inputs: list[Tensor], text: str) -> list[Tensor]:
    program = _decode(text)
    # The casts that autocast wanted are already in the program.
    with torch.no_grad(), torch._C._DisableAutocast():
        inputs = [tensor.detach() for tensor in inputs]
        totals = [_start_total(output) for output in program.outputs]
        for start in range(0, program.tokens, program.chunk):
            _run_chunk(text, inputs, totals, start)
        for index, output in enumerate(program.outputs):
            totals[index] = totals[index].to(getattr(torch, output.dtype))
    return totals


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("compat", "FRAGMENT")
    # Any strides will do. Asked for exact ones, Inductor can pass a view that assumes the padded ones.
    library.define("chunk_loop(Tensor[] inputs, str program) -> Tensor[]", tags=(torch.Tag.flexible_layout,))
    library.impl("chunk_loop", _run, "CompositeExplicitAutograd")
    torch.library.register_fake(
        "compat::chunk_loop", lambda inputs, text: [o.allocate() for o in _decode(text).outputs], lib=library
    )
    return library


def chunk_loop_op() -> Any:
    """The op, registered on first use."""
    _library()
    return torch.ops.compat.chunk_loop.default
