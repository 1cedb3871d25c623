"""The guards of a graph that serves many lengths: short or long, and which sizes are the same."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._guards import TracingContext
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from compat._graph import exact, hints, read, signatures
from compat._graph.rules import rule_of


def _declared_ranges(shape_env: Any) -> list[tuple[Any, Any]]:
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


def _has_declared_range(size: torch.SymInt) -> bool:
    declared = _declared_ranges(size.node.shape_env)
    return any(size.node.expr.free_symbols & other.node.expr.free_symbols for other, _ in declared)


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
    if _has_declared_range(size):
        # The user has asked for one graph, and it is the long calls that need a plan.
        return {length: min_sequence} if length.is_Symbol and hints.of(size) < min_sequence else {}
    # A guard that left a single length would make it a constant, which `mark_dynamic` refuses.
    threshold = int(min(min_sequence, bounds.upper - 1))
    return {} if bounds.lower >= threshold - 1 or size >= threshold else None


def _sizes_that_meet(graph: Graph) -> Iterator[tuple[Any, Any]]:
    for node in graph.nodes:
        signature = rule_of(node).signature
        if signature not in (signatures.broadcast, signatures.along_dim):
            continue
        shapes = [list(tensor.shape) for operand in read.operands(node) for tensor in read.tensors(operand)]
        if signature is signatures.along_dim:
            for sizes in filter(None, shapes):
                sizes[read.argument(node, "dim") % len(sizes)] = 1
        for one, other in itertools.pairwise(shapes):
            yield from zip(reversed(one), reversed(other), strict=False)


def _equate(one: Any, other: Any) -> None:
    """Never to a constant, which `mark_dynamic` refuses."""
    sizes = (one, other)
    if exact.of(one) == exact.of(other) or not all(exact.symbols(exact.of(size)) for size in sizes):
        return
    if hints.of(one) and hints.of(one) == hints.of(other) and not any(map(_has_declared_range, sizes)):
        bool(one == other)  # asking adds the guard, and torch then replaces a symbol


def equate_sizes(graph: Graph) -> None:
    """Guard that sizes which meet in an op, and are equal now, always are.

    Each input has symbols of its own. Of labels torch learns only that they are no longer than the logits,
    or that both have as many tokens in all, and neither lets the two be cut into the same chunks.
    """
    values = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    inputs = [size for value in values for size in getattr(value, "shape", ()) if not isinstance(size, int)]
    if not inputs:
        return
    for one, other in _sizes_that_meet(graph):
        if exact.of(one) == exact.of(other) or hints.of(one) != hints.of(other):
            continue
        ones, others = (exact.symbols(exact.of(size)) for size in (one, other))
        own, their = (
            [size for size in inputs if exact.of(size) in symbols]
            for symbols in (ones - others, others - ones)
        )
        for pair in itertools.product(own, their):
            _equate(*pair)
        _equate(one, other)
