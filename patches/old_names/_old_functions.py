"""Functions that torch has dropped, in terms of what it still has. Imported when one is first used."""

from typing import Any

import torch


def export_for_inference(
    mod: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strict: bool = True,
    preserve_module_call_signature: tuple[str, ...] = (),
    decomp_table: Any = None,
) -> torch.export.ExportedProgram:
    """`export`, then `run_decompositions`. It was strict by default in every release that had it."""
    return torch.export.export(
        mod,
        args,
        kwargs,
        dynamic_shapes=dynamic_shapes,
        strict=strict,
        preserve_module_call_signature=preserve_module_call_signature,
    ).run_decompositions(decomp_table)


def _depends_on_data(condition: bool | torch.SymBool) -> bool:
    return isinstance(condition, torch.SymBool) and not condition.node.has_hint()


def definitely_true(a: bool | torch.SymBool) -> bool:
    """Unlike `guard_or_false`, it does not reason about a condition that depends on data."""
    return not _depends_on_data(a) and bool(a)


def definitely_false(a: bool | torch.SymBool) -> bool:
    return not _depends_on_data(a) and not bool(a)
