"""On long sequences, recompute matmuls and pointwise ops in the backward instead of saving them.

Torch's partitioner never recomputes a matmul, so activation memory grows with every layer's full width.
At long sequences attention dominates the FLOPs, and rebuilding the rest is nearly free. The policy, the
chunking and the cost model are in `compat.long_context`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from compat._engine.declaration import Patch, Probe, Provide, Wrap
from compat.long_context import hooks, loop_op, notices, planner
from compat.long_context.options import Options


def _is_under_inductor() -> bool:
    # The partitioner's own `compiler` argument says "inductor" for every backend.
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and not isinstance(virtualized.V.fake_mode, virtualized.NullHandler)


def _partition(
    options: Options, original: Callable[..., Any], joint_module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    partition = functools.partial(original, joint_module, *args, **kwargs)
    if hooks.current_attempt.get():  # `project` is planning with options of its own
        return partition()
    try:
        result_count, fused = kwargs["num_fwd_outputs"], _is_under_inductor()
        chosen = planner.choose(options, joint_module, partition, result_count=result_count, fused=fused)
    except Exception as error:
        # A graph that we cannot plan must still compile. If the fault is torch's, it raises again here.
        stock = partition()
        notices.announce_failure(error)
        return stock
    notices.announce(options, chosen.plan, chosen.has_layers)
    return chosen.forward, chosen.backward


def _register_loop_op(options: Options) -> Any:
    """Now, because a graph from the disk cache calls the op without passing through the partitioner."""
    return loop_op.chunk_loop_op()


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
    edits=(
        *hooks.EDITS,
        Wrap(f"{hooks.PARTITIONERS}:min_cut_rematerialization_partition", _partition, in_place=True),
        Provide(f"{hooks.PARTITIONERS}:_compat_chunk_loop", _register_loop_op),
    ),
    probe=Probe(_probe, ["8 floats saved per token", "eager's gradient"]),
    options=Options,
    changes_compiled_code=True,
)
