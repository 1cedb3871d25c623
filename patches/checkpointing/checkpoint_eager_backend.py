"""Compiled with `backend="eager"`, a checkpoint that has dropout gives wrong gradients.

Dynamo's checkpoint op turns `preserve_rng_state` off, as AOTAutograd replays random ops in its own way. A
backend without AOTAutograd has no such replay, so its backward draws new masks. Before 2.12 only a checkpoint
with a `context_fn` is recomputed there; from 2.12 every one is.

We turn it off while the op is traced, and otherwise pass on what the caller asked for. It also stays off
while a CUDA graph is captured.
"""

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Splice
from compat._engine.errors import Mismatch
from compat._engine.outcomes import mattered, what_mattered

_NAME = "checkpoint_eager_backend"
_MODULE = "torch._higher_order_ops.wrap"
_TURN_OFF = "kwargs['preserve_rng_state'] = False"


def _leave_choice_to_hook(tree: ast.FunctionDef, hook_name: str) -> None:
    nodes = list(ast.walk(tree))
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node) == _TURN_OFF]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "checkpoint"]
    if len(assignments) != 1 or len(calls) != 1:
        raise Mismatch(f"one {_TURN_OFF} and one call of checkpoint", f"{len(assignments)} and {len(calls)}")
    assignments[0].value = ast.parse("kwargs.get('preserve_rng_state', True)", mode="eval").body
    calls[0].args.insert(0, calls[0].func)
    calls[0].func = ast.Name(hook_name, ast.Load())


def _checkpoint(checkpoint: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    from torch._guards import detect_fake_mode

    from compat.patches import _generators

    if not torch.is_grad_enabled() or not _generators.can_be_read() or detect_fake_mode(args):
        kwargs["preserve_rng_state"] = False
    if not kwargs["preserve_rng_state"] or what_mattered(_NAME):
        return checkpoint(function, *args, **kwargs)
    before = _generators.read(_generators.sources_of(args))
    result = checkpoint(function, *args, **kwargs)
    if _generators.moved_since(before):
        mattered(_NAME, "a checkpoint would have drawn new random numbers in the backward")
    return result


def _probe() -> dict[str, int]:
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    save_nothing = functools.partial(create_selective_checkpoint_contexts, [])

    def block(x: torch.Tensor) -> Any:
        return checkpoint(torch.nn.functional.dropout, x, use_reentrant=False, context_fn=save_nothing)

    x = torch.ones(256, requires_grad=True)
    y = torch.compile(block, backend="eager", fullgraph=True)(x)
    return {"wrong gradient entries": int(y.ne(torch.autograd.grad(y.sum(), x)[0]).sum())}


PATCH = Patch(
    name=_NAME,
    summary='A checkpoint compiled with backend="eager" draws new dropout masks in the backward',
    range=">=2.6",
    edits=(
        Splice(
            f"{_MODULE}:TagActivationCheckpoint.__call__", _leave_choice_to_hook, _checkpoint, range="<2.9"
        ),
        Splice(
            f"{_MODULE}:tag_activation_checkpoint_impl", _leave_choice_to_hook, _checkpoint, range=">=2.9"
        ),
        Splice(f"{_MODULE}:WrapActivationCheckpoint.__call__", _leave_choice_to_hook, _checkpoint),
    ),
    probe=Probe(_probe, {"wrong gradient entries": 0}),
)
