"""Which ops may run on each rank's part of a `Partial` DTensor, before its pending reduction."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.outcomes import mattered

aten = torch.ops.aten
_TRUTH_OPS = (aten.any.default, aten.any.dim, aten.all.default, aten.all.dim)
# On a sum, each rank takes a share of the value that these ops write or add.
SHARING_OPS = (aten.fill_.Scalar, aten.add.Tensor, aten.add_.Tensor, aten.add.Scalar, aten.add_.Scalar)
_LINEAR_SCALING_OPS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Scalar)
SCALING_OPS_IN_PLACE = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
_REVISED_OPS = {*_TRUTH_OPS, *SHARING_OPS, *SCALING_OPS_IN_PLACE, aten._to_copy.default}


def is_norm(placement_or_reduction: Any) -> bool:
    return hasattr(placement_or_reduction, "norm_type")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | torch.SymInt | torch.SymFloat)


def pending(spec: Any) -> dict[int, Any]:
    """By axis of the mesh, the reductions that other ranks have a part in."""
    placements = enumerate(getattr(spec, "placements", ()))
    return {axis: p for axis, p in placements if p.is_partial() and spec.mesh.size(axis) > 1}


def summed_axes(spec: Any) -> list[int]:
    """A subclass of `Partial`, such as that of a norm or an embedding, is no plain sum."""
    return [a for a, p in pending(spec).items() if type(p).__name__ == "Partial" and p.reduce_op == "sum"]


def _pending_in(operand: Any) -> list[Any]:
    """The same for a strategy, a tuple of them, or a plain value."""
    if hasattr(operand, "strategies"):
        return [p for choice in operand.strategies for p in pending(choice.output_spec).values()]
    children = operand.children if hasattr(operand, "children") else getattr(operand, "childs", ())
    return [placement for child in children for placement in _pending_in(child)]


def _commutes_with_reduction(placement: Any, reduction: Any) -> bool:
    if is_norm(placement) or is_norm(reduction):
        return is_norm(placement) and placement.norm_type == getattr(reduction, "norm_type", None) != 0
    return placement.reduce_op == reduction or {placement.reduce_op, reduction} == {"sum", "avg"}


def reduction_commutes(operand: Any, reduction: Any) -> bool:
    placements = _pending_in(operand)
    if not placements or (not is_norm(reduction) and all(size == 1 for size in operand.shape)):
        return True
    return all(_commutes_with_reduction(placement, reduction) for placement in placements)


def pointwise_commutes(schema: Any) -> bool:
    name, operands = schema.op._opname.removeprefix("_foreach_"), schema.args_schema
    placements = [placement for operand in operands for placement in _pending_in(operand)]
    if name in ("mul", "div"):
        return not any(map(is_norm, placements))  # a pending norm loses the sign of a factor
    if name not in ("add", "add_") or not placements:
        return True
    if not any(is_number(operand) or isinstance(operand, list) for operand in operands[:2]):
        commuting = {"avg", "sum"}
    else:
        commuting = {"avg", "max", "min"} | ({"sum"} if schema.op in SHARING_OPS else set())
    # No rank can add its share to an embedding's part, which is masked later.
    is_masked = "max" in commuting and any(type(p).__name__ != "Partial" for p in placements)
    return not is_masked and all(not is_norm(p) and p.reduce_op in commuting for p in placements)


def _value_survives(placement: Any, op: Any, spec: Any, dtype: Any) -> bool:
    """Whether a cast or a test of truth gives the same for the parts as for the whole."""
    source = spec.tensor_meta.dtype
    if op in _TRUTH_OPS:
        is_or = placement.reduce_op in ("sum", "max")  # the sum of truth values is their `or`
        return source == torch.bool and (spec.shape.numel() == 1 or is_or == (op._opname == "any"))
    if dtype in (None, source):
        return True
    if source == torch.bool:
        return True
    if dtype == torch.bool:
        return False
    rounds = (source.is_floating_point or source.is_complex) and not (
        dtype.is_floating_point or dtype.is_complex
    )
    return not rounds or placement.reduce_op in ("max", "min")


def _with_first(schema: Any, spec: Any) -> Any:
    return type(schema)(schema.op, (spec, *schema.args_schema[1:]), schema.kwargs_schema, schema.schema_info)


def _placed(spec: Any, placements: Any) -> Any:
    return type(spec)(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)


def _reaches_our_writes(decision: Any, schema: Any, spec: Any) -> Any:
    is_concerned = (
        summed_axes(spec) if schema.op in SHARING_OPS else any(map(is_norm, pending(spec).values()))
    )
    if decision.needs_redistribute or not (is_concerned and is_number(schema.args_schema[1])):
        return decision
    # Nothing moves. This only brings each such call, with its own scalar, to `_partial_writes`.
    return dataclasses.replace(decision, redistribute_schema=schema, needs_redistribute=True)


def _reduced_by(reduce_op: str, decision: Any, axes: list[int]) -> Any:
    """The same decision, with another reduction pending on these axes of its result."""
    if not axes:
        return decision
    spec = decision.output_spec
    placements = (type(p)(reduce_op) if axis in axes else p for axis, p in enumerate(spec.placements))
    return dataclasses.replace(decision, output_spec=_placed(spec, placements))


def _reduces_first(propagate: Callable[[Any], Any], schema: Any, spec: Any) -> Any:
    from torch.distributed.tensor import Replicate

    mattered("dtensor_partial", f"{schema.op} would have run on each rank's part of a Partial DTensor")
    whole = _placed(spec, (Replicate() if p.is_partial() else p for p in spec.placements))
    decision = propagate(reduced := _with_first(schema, whole))
    inputs = decision.redistribute_schema if decision.needs_redistribute else reduced
    return dataclasses.replace(decision, redistribute_schema=inputs, needs_redistribute=True)


def revise(propagate: Callable[[Any], Any], schema: Any) -> Any:
    """DTensor's decision for an op, which it caches, changed where the op would go wrong on the parts."""
    decision, op = propagate(schema), schema.op
    if op not in _REVISED_OPS:
        return decision
    spec = (decision.redistribute_schema or schema).args_schema[0]
    if op in SHARING_OPS or op in SCALING_OPS_IN_PLACE:
        return _reaches_our_writes(decision, schema, spec)
    dtype = schema.kwargs_schema.get("dtype")
    if not all(_value_survives(placement, op, spec, dtype) for placement in pending(spec).values()):
        decision = _reduces_first(propagate, schema, spec)
    summed = summed_axes(decision.output_spec)
    if op._opname == "all":  # a sum would be true if any rank's rows are
        return _reduced_by("product", decision, [axis for axis in summed if spec.placements[axis].is_shard()])
    if dtype not in (None, torch.bool) and spec.tensor_meta.dtype == torch.bool:
        return _reduced_by("max", decision, summed)  # as numbers, a sum would count the ranks
    return decision


def keep_norm_pending(op_info: Any) -> None:
    """A factor with no sign needs no collective. DTensor's cache does not tell factors apart, so we do."""
    if op_info.schema.op not in _LINEAR_SCALING_OPS:
        return
    spec, factor = op_info.flat_args_schema[0], op_info.local_args[1]
    if type(factor) in (int, float) and factor >= 0 and any(map(is_norm, pending(spec).values())):
        result = op_info.output_sharding.output_spec
        op_info.output_sharding = type(op_info.output_sharding)(_placed(result, spec.placements))
