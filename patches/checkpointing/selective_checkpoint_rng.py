"""Gradients are wrong with dropout under a selective checkpoint that saves a random op.

The recomputation rewinds the generator, and takes a saved op's result without running it. So the generator
lags from there on. Saving attention that has dropout is enough to give the next dropout another mask.

We note where each random op left the generator, and move it there when the op is skipped. This covers custom
ops and generators that are passed as arguments, but not the capture of a CUDA graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_MODULE = "torch.utils.checkpoint"


def _share_draws(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from compat.patches.checkpointing._skipped_draws import Draws, may_draw

    forward, recompute = contexts = original(*args, **kwargs)
    draws = Draws()
    forward.compat_draws, recompute.compat_draws = (may_draw, draws.record), (may_draw, draws.replay)
    return contexts


def _follow_generators(
    original: Callable[..., Any], self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    may_draw, follow = vars(self).get("compat_draws", (None, None))
    if may_draw is None or not may_draw(func):
        return original(self, func, types, args, kwargs)
    return follow(functools.partial(original, self, func, types, args, kwargs), func, args, kwargs or {})


def _noise_then_dropout(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.dropout(x + 0 * torch.randn_like(x), 0.5)


def _probe() -> dict[str, int]:
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    save_noise = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.randn_like.default])
    x = torch.ones(256, requires_grad=True)
    y = checkpoint(_noise_then_dropout, x, use_reentrant=False, context_fn=save_noise)
    return {"wrong gradient entries": int(y.ne(torch.autograd.grad(y.sum(), x)[0]).sum())}


PATCH = Patch(
    name="selective_checkpoint_rng",
    summary="A selective checkpoint that saves a random op replays later dropout with another mask",
    range=">=2.6",
    edits=(
        Wrap(f"{_MODULE}:create_selective_checkpoint_contexts", _share_draws, in_place=True),
        Wrap(f"{_MODULE}:_CachingTorchDispatchMode.__torch_dispatch__", _follow_generators, in_place=True),
        Wrap(f"{_MODULE}:_CachedTorchDispatchMode.__torch_dispatch__", _follow_generators, in_place=True),
    ),
    probe=Probe(_probe, {"wrong gradient entries": 0}),
)
