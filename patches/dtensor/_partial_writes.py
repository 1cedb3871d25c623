"""Make the ranks' parts of a `Partial` DTensor stand for the right value after an op, with no collective."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compat._engine.outcomes import mattered
from compat.patches.dtensor._partial_rules import (
    SCALING_OPS_IN_PLACE,
    SHARING_OPS,
    is_norm,
    is_number,
    pending,
    summed_axes,
)

# With no negative argument, these leave a norm a number that a pending norm can stand for.
_KEEPS_SIGN = {
    *("abs_", "add_", "clamp_", "clamp_max_", "clamp_min_", "div_", "exp_", "mul_", "nan_to_num_", "pow_"),
    *("reciprocal_", "relu_", "rsqrt_", "sqrt_", "zero_"),
}


def _is_first(spec: Any, axes: list[int]) -> bool:
    return not any(spec.mesh.get_coordinate()[axis] for axis in axes)


def _share(value: Any, spec: Any) -> Any:
    axes = summed_axes(spec)
    if not (spec.tensor_meta.dtype.is_floating_point or spec.tensor_meta.dtype.is_complex):
        return value if _is_first(spec, axes) else type(value)(0)
    # Equal shares keep a compiled graph the same on every rank.
    for axis in axes:
        value = value / spec.mesh.size(axis)
    return value


def _refuse_a_sign(op: Any, others: list[Any]) -> None:
    has_no_sign = all(value is None or (is_number(value) and value >= 0) for value in others)
    if op._opname.removeprefix("_foreach_") not in _KEEPS_SIGN or not has_no_sign:
        raise RuntimeError(
            f"{op} could make a norm negative that is still to be reduced, and its sign would be lost. "
            "Use the out-of-place form, or redistribute the norm to Replicate() first"
        )


def _target(own: torch.Tensor, whole: torch.Tensor, spec: Any, reduced: dict[int, Any]) -> torch.Tensor:
    """What to run the op on. A whole value is also its own average or maximum, but only one term of a sum."""
    if not _is_first(spec, [axis for axis, placement in reduced.items() if placement.reduce_op == "sum"]):
        own.copy_(torch.zeros_like(own))
        return whole
    return own.copy_(whole)


def _can_write_back(placement: Any) -> bool:
    if is_norm(placement):
        return placement.reduce_op != "sum" or placement.norm_type >= 0
    return type(placement).__name__ == "Partial" and placement.reduce_op != "product"


def _write_back(op_info: Any, given: list[Any], inputs: Any) -> None:
    """DTensor has reduced the tensors that an op is to change, and would change only those copies."""
    written = tree_leaves(inputs.args_schema[0])
    arguments = list(op_info.local_args)
    for index, (spec, moved) in enumerate(zip(op_info.flat_args_schema, written, strict=False)):
        placements = zip(getattr(spec, "placements", ()), getattr(moved, "placements", ()), strict=False)
        changes = {axis: (old, new) for axis, (old, new) in enumerate(placements) if old != new}
        if not changes or not all(
            _can_write_back(old) and new.is_replicate() for old, new in changes.values()
        ):
            continue
        if any(map(is_norm, pending(spec).values())):
            _refuse_a_sign(inputs.op, [*given[len(written) :], *op_info.local_kwargs.values()])
        reduced = {axis: old for axis, (old, _) in changes.items()}
        arguments[index] = _target(given[index], arguments[index], spec, reduced)
        mattered("dtensor_partial", f"{inputs.op} on a Partial DTensor would have changed only a copy")
    op_info.local_args = tuple(arguments)


def keep_scalars(op_info: Any, given: list[Any]) -> None:
    op = op_info.schema.op
    # Other ops, such as views, have their sizes rewritten on purpose.
    if torch.Tag.pointwise in op.tags or op._opname.startswith("_foreach_"):
        op_info.local_args = tuple(
            new if hasattr(spec, "placements") else old
            for spec, old, new in zip(op_info.flat_args_schema, given, op_info.local_args, strict=True)
        )


def after_redistribution(op_info: Any, given: list[Any], inputs: Any) -> None:
    """`given` are the local arguments from before it, and `inputs` says where each one went."""
    op, first = inputs.op, inputs.args_schema[0]
    if op in SHARING_OPS and summed_axes(first) and is_number(given[1]):
        op_info.local_args = (op_info.local_args[0], _share(given[1], first), *op_info.local_args[2:])
        if isinstance(given[1], int | float) and given[1]:
            mattered("dtensor_partial", f"{op} on a Partial DTensor would have counted once per rank")
    elif op in SCALING_OPS_IN_PLACE and is_number(given[1]) and any(map(is_norm, pending(first).values())):
        _refuse_a_sign(op, given[1:2])
    if op._opname.endswith("_") and op._schema.is_mutable:
        _write_back(op_info, given, inputs)
