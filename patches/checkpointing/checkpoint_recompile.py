"""After a recompile, `checkpoint(compiled_function, ...)` raises `CheckpointError` or gives wrong gradients.

A second input size makes Dynamo compile a graph for any size, and prefer it from then on. A checkpoint whose
forward ran the first graph then hands that graph's backward the tensors that the second one saves. If their
shapes differ, torch raises "Recomputed values ... have different metadata". Otherwise it computes with them.

In a job with checkpoints, we add a guard to each graph of a function that has several, so that a
recomputation runs the graph that its forward ran. All other calls choose their graph as on stock torch, and
nothing more is compiled.

Apply the patch before the first compiled call.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _note_checkpoint(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from compat.patches.checkpointing._graph_choice import note_checkpoint

    original(self, *args, **kwargs)
    note_checkpoint(self)


def _note_graph(
    original: Callable[..., Any],
    code: CodeType,
    globals: Any,
    locals: Any,
    builtins: Any,
    closure: Any,
    compiler_fn: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from compat.patches.checkpointing._graph_choice import note_new_graph

    result = original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)
    if compiled := getattr(result, "guarded_code", result):  # wrapped from 2.7
        note_new_graph(code, compiled.guard_manager, compiler_fn)
    return result


def _forget() -> None:
    if graph_choice := sys.modules.get("compat.patches.checkpointing._graph_choice"):
        graph_choice.forget()


def _expert(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table[rows].sin().sum()


def _probe() -> float:
    from torch.utils.checkpoint import checkpoint

    expert, table = torch.compile(_expert, backend="aot_eager"), torch.zeros(8, 4, requires_grad=True)
    # The first compile starts CUDA, if there is a GPU, which a checkpoint that keeps random state refuses.
    settings: Any = {"use_reentrant": False, "preserve_rng_state": False}
    losses: Any = [checkpoint(expert, table * 1, torch.arange(n) % 8, **settings) for n in (2, 50)]
    return torch.autograd.grad(losses, table)[0][0, 0].item()


PATCH = Patch(
    name="checkpoint_recompile",
    summary="After a recompile, a checkpoint around compiled code recomputes with another graph",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/166926",
    edits=(
        Wrap("torch.utils.checkpoint:_CheckpointFrame.__init__", _note_checkpoint),
        Wrap("torch._dynamo.convert_frame:_compile", _note_graph),
    ),
    on_revert=_forget,
    probe=Probe(_probe, 8.0),
)
