"""Part short sequences from long ones in a graph that serves many lengths."""

from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from compat._graph import hints


def _declared_ranges(shape_env: Any) -> list[tuple[torch.SymInt, Any]]:
    """The sizes for which `mark_dynamic` was given a `min` or a `max`. Torch forbids a guard on them."""
    return [
        (size, constraint.vr)
        for tracked in getattr(shape_env, "tracked_fakes", None) or ()
        if isinstance(tracked.fake, torch.Tensor)
        for size, constraint in zip(
            tracked.fake.shape,
            getattr(tracked.symbolic_context, "constraint_sizes", None) or (),
            strict=False,
        )
        if isinstance(size, torch.SymInt) and isinstance(constraint, StrictMinMaxConstraint)
    ]


def describe_declared_ranges() -> str:
    """For the cache key: a graph that was cached with our guard would break these ranges."""
    context = TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    return " ".join(f"{span.lower}..{span.upper}" for _, span in _declared_ranges(shape_env))


def planned_sizes(size: Any, min_sequence: int) -> dict[Any, int] | None:
    """None for a short sequence. Otherwise the symbols to estimate at other values than this call's.

    For a symbolic length this adds a guard, so that the first call on the other side compiles again.
    """
    if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
        return {} if hints.of(size) >= min_sequence else None
    shape_env, length = size.node.shape_env, size.node.expr
    bounds = shape_env.bound_sympy(length)
    if bounds.upper < min_sequence:
        return None
    if any(length.free_symbols & other.node.expr.free_symbols for other, _ in _declared_ranges(shape_env)):
        # The user has asked for one graph, and it is the long calls that need a plan.
        return {length: min_sequence} if length.is_Symbol and hints.of(size) < min_sequence else {}
    # A guard that left a single length would make it a constant, which `mark_dynamic` refuses.
    threshold = int(min(min_sequence, bounds.upper - 1))
    return {} if bounds.lower >= threshold - 1 or size >= threshold else None
