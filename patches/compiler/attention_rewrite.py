"""Under Inductor, hand-written attention has another scale, softmax axis or mask than in eager.

Inductor replaces `softmax(q @ k.T / scale + mask) @ v` with a fused kernel. Its patterns match the ops and
ignore their constants, which changes the loss and the gradients. Torch 2.15 checks the constants, but still
turns `masked_fill(mask == 0, ...)` into `mask != 1`, which hides keys that are marked with a 2.

We leave attention unfused if the kernel would change its scale, its softmax axis, the order of its dimensions
or its mask. We also keep the meaning of `mask == 0`.

- Unfused attention holds all its scores in memory. To fuse it, call `scaled_dot_product_attention` with your
  `scale`.
- A fill of -10,000 or less counts as minus infinity, as on stock torch. That changes only a row that hides
  every key. The graph cannot show whether there is one, and unfusing all such attention would cost the memory
  of its scores.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Splice, Wrap
from compat._engine.errors import Mismatch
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


def _keep_all_but_zero(tree: ast.FunctionDef, hook: str) -> None:
    tests = [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    found = [test for test in tests if ast.unparse(test) == "attn_mask == 1"]
    if len(found) != 1:
        raise Mismatch("one attn_mask == 1", str(len(found)))
    found[0].ops, found[0].comparators = [ast.NotEq()], [ast.Constant(0)]


def _attend_to_marked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, marks: torch.Tensor
) -> torch.Tensor:
    query, key, value = (part.permute(0, 2, 1, 3) for part in (query, key, value))
    scores = query @ key.transpose(-2, -1) / 2.0
    is_hidden = (marks == 0).view(2, 1, 1, 2).expand_as(scores)
    return scores.masked_fill(is_hidden, torch.full((), -torch.inf)).softmax(-1) @ value


def _attend_over_queries(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return (query @ key.transpose(-2, -1) / 2.0).softmax(-2) @ value


def _probe() -> str:
    from compat.patches.compiler._inductor_probe import require_compiler

    require_compiler()
    inputs = [torch.randn(2, 2, 4, 8) for _ in range(3)]
    calls: Any = {
        _attend_over_queries: inputs,
        _attend_to_marked: [*inputs, torch.tensor([[1.0, 2.0], [1.0, 0.0]])],
    }
    is_same = all(
        torch.compile(attend)(*args).allclose(attend(*args), atol=1e-4) for attend, args in calls.items()
    )
    return "eager's result" if is_same else "another result"


PATCH = Patch(
    name="attention_rewrite",
    summary="Inductor's fusion of hand-written attention loses its scale, softmax axis or mask value",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/pull/174361",
    edits=(
        Wrap(f"{_PATTERNS}:_sfdp_params_check", _check_constants, in_place=True, range="<2.15"),
        Wrap(f"{_PATTERNS}:_sfdp_extra_check", _check_if_given_a_match, in_place=True, range=">=2.9,<2.15"),
        Splice(f"{_PATTERNS}:_sfdp_replacement_15", _keep_all_but_zero),
        Splice(f"{_PATTERNS}:_sfdp_replacement_17", _keep_all_but_zero),
        Splice(f"{_PATTERNS}:_sfdp_replacement_20", _keep_all_but_zero, range=">=2.8"),
    ),
    probe=Probe(_probe, "eager's result"),
    changes_compiled_code=True,
)
