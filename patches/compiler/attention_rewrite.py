"""Inductor replaces hand-written attention with a fused kernel that computes something else.

Its patterns match the ops and ignore their constants. So a model loses its scale, its softmax axis, the order
of its dimensions or the value with which it masks, in the loss and in the gradients.

We check those constants, and leave a match unfused if the replacement would not keep them.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_PATTERNS = "torch._inductor.fx_passes.fuse_attention"


def _keeps_constants(match: Any) -> bool:
    from compat.patches.compiler._attention_match import what_would_change

    if changed := what_would_change(match):
        mattered("attention_rewrite", f"Inductor would have changed the {changed} of hand-written attention")
    return not changed


def _check_constants(original: Callable[..., bool], match: Any, *args: Any, **kwargs: Any) -> bool:
    return original(match, *args, **kwargs) and _keeps_constants(match)


def _check_if_given_a_match(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The target makes checks, but one pattern has it as its check, and so accepts every match."""
    from torch._inductor.pattern_matcher import Match

    if args and isinstance(args[0], Match) and not _keeps_constants(args[0]):
        return False
    return original(*args, **kwargs)


def _attend_over_queries(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return (query @ key.transpose(-2, -1) / 2.0).softmax(-2) @ value


def _probe() -> str:
    from compat.patches.compiler._inductor_probe import require_compiler

    require_compiler()
    inputs = [torch.randn(2, 2, 4, 8) for _ in range(3)]
    got, want = torch.compile(_attend_over_queries)(*inputs), _attend_over_queries(*inputs)
    return "eager's result" if got.allclose(want, atol=1e-4) else "another result"


PATCH = Patch(
    name="attention_rewrite",
    summary="Inductor's fusion of hand-written attention loses its scale, softmax axis or mask value",
    range=">=2.6,<2.15",
    upstream="https://github.com/pytorch/pytorch/pull/174361",
    edits=(
        Wrap(f"{_PATTERNS}:_sfdp_params_check", _check_constants, in_place=True),
        Wrap(f"{_PATTERNS}:_sfdp_extra_check", _check_if_given_a_match, in_place=True, range=">=2.9"),
    ),
    probe=Probe(_probe, "eager's result"),
    changes_compiled_code=True,
)
