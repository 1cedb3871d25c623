"""On long sequences, a compiled model saves every matmul's result for the backward, which fills the memory.

Torch's partitioner never recomputes a matmul, so activation memory grows with every layer's full width. At
long sequences attention dominates the FLOPs, and rebuilding the rest is nearly free.

We recompute matmuls and pointwise ops in the backward instead of saving them. [Long context](long-context.md)
has the options, the limits and the figures. The code is in `compat.long_context`.
"""

from typing import Any

import torch

from compat._engine.declaration import Patch, Probe
from compat.long_context import _entry
from compat.long_context._chunk import buffers
from compat.long_context._options import Options


def _probe() -> list[Any]:
    x = torch.randn(1, 4096, 8)
    up, down = torch.randn(8, 64, requires_grad=True), torch.randn(64, 8, requires_grad=True)

    def block(x: torch.Tensor) -> torch.Tensor:
        return x + (x @ up).tanh() @ down

    widths = []

    def note_width(saved: torch.Tensor) -> torch.Tensor:
        widths.append(saved.numel() // 4096)
        return saved

    compiled = torch.compile(block, backend="aot_eager")
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(note_width, lambda saved: saved):
        loss = compiled(x).mean()
    got, want = torch.autograd.grad(loss, up)[0], torch.autograd.grad(block(x).mean(), up)[0]
    return [
        f"{max(widths)} floats saved per token",
        "eager's gradient" if got.allclose(want) else "wrong gradient",
    ]


PATCH = Patch(
    name="min_cut",
    summary="Long sequences save every matmul's result for the backward",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/197838",
    edits=_entry.EDITS,
    on_apply=_entry.register_loop_op,
    on_revert=buffers.undo,
    cache_key=_entry.cache_key,
    probe=Probe(_probe, ["8 floats saved per token", "eager's gradient"]),
    options=Options,
    changes_compiled_code=True,
)
