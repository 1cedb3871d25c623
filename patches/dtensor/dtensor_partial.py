"""A `Partial` DTensor gives a wrong norm or maximum, and a scalar added to it is added once per rank.

DTensor runs some ops on each rank's part and reduces afterwards, though the op and the pending reduction do
not commute. For those we take the path of any non-linear op, which reduces first. An in-place add cannot take
that path, since it would change a temporary; it raises, as it does from 2.11.

Before 2.9 that path has a fault of its own: it reuses the scalars of the first such call. We put the caller's
back, or `x + 5` after `x + 1` would add 1.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches._dtensor import forget_earlier_decisions

_OPS = "torch.distributed.tensor._ops"


def _pending(operand: Any) -> list[Any]:
    """The `Partial` placements of an operand, which is a strategy, a tuple of them, or a plain value."""
    if hasattr(operand, "strategies"):
        return [p for choice in operand.strategies for p in choice.output_spec.placements if p.is_partial()]
    children = operand.children if hasattr(operand, "children") else getattr(operand, "childs", ())
    return [placement for child in children for placement in _pending(child)]


def _is_norm(placement_or_reduction: Any) -> bool:
    return hasattr(placement_or_reduction, "norm_type")


def _commutes_with_reduction(placement: Any, reduction: Any) -> bool:
    if _is_norm(placement) or _is_norm(reduction):
        return _is_norm(placement) and placement.norm_type == getattr(reduction, "norm_type", None) != 0
    return placement.reduce_op == reduction or {placement.reduce_op, reduction} == {"sum", "avg"}


def _commutes_with_add(placement: Any, adds_scalar: bool) -> bool:
    commuting = ("avg", "max", "min") if adds_scalar else ("avg", "sum")
    return not _is_norm(placement) and placement.reduce_op in commuting


# An in-place wrapper gets every argument by position, and 2.6 has the mesh in front.
def _reduction(original: Callable[..., Any], *args: Any) -> Any:
    *mesh, operand, dims, keep_dim, is_linear, reduction = args
    if is_linear and not all(_commutes_with_reduction(p, reduction) for p in _pending(operand)):
        is_linear = False
        mattered("dtensor_partial", "a reduction would have run on each rank's part of a Partial DTensor")
    return original(*mesh, operand, dims, keep_dim, is_linear, reduction)


def _pointwise(original: Callable[..., Any], *args: Any) -> Any:
    from torch.distributed.tensor._op_schema import StrategyType

    *mesh, schema, linearity = args
    name, operands = schema.op._opname.removeprefix("_foreach_"), schema.args_schema
    pending = [placement for operand in operands for placement in _pending(operand)]
    if name in ("add", "add_"):
        adds_scalar = not all(isinstance(operand, StrategyType) for operand in operands[:2])
        if name == "add_" and not all(_commutes_with_add(p, adds_scalar) for p in _pending(operands[0])):
            raise RuntimeError(
                f"{schema.op} on a DTensor placed as {_pending(operands[0])} would add once per rank. "
                "Add out of place, or redistribute the tensor to Replicate() first"
            )
        commutes = all(_commutes_with_add(placement, adds_scalar) for placement in pending)
    else:
        # A pending norm loses the sign of a factor.
        commutes = name not in ("mul", "div") or not any(map(_is_norm, pending))
    if not commutes and name == "add" and adds_scalar:
        mattered("dtensor_partial", "a scalar would have been added to a Partial DTensor once per rank")
    return original(*mesh, schema, linearity if commutes else False)


def _keep_scalars(original: Callable[..., None], op_info: Any, suggested_input_schema: Any) -> None:
    given, op = op_info.local_args, op_info.schema.op
    original(op_info, suggested_input_schema)
    # Other ops, such as views, have their sizes rewritten on purpose.
    if torch.Tag.pointwise in op.tags or op._opname.startswith("_foreach_"):
        op_info.local_args = tuple(
            new if hasattr(spec, "placements") else old
            for spec, old, new in zip(op_info.flat_args_schema, given, op_info.local_args, strict=True)
        )


def _probe() -> list[torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    local = torch.tensor([[3.0, 0.0], [0.0, 4.0]])[torch.distributed.get_rank()]
    total: Any = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Partial()])
    return [torch.linalg.vector_norm(total).full_tensor(), (total + 1).full_tensor()]


PATCH = Patch(
    name="dtensor_partial",
    summary="A Partial DTensor gives a wrong norm, and adds a scalar once per rank",
    range=">=2.6,<2.11",
    upstream="https://github.com/pytorch/pytorch/issues/149768",
    # In place, since DTensor's table of strategies holds these functions.
    edits=(
        Wrap(f"{_OPS}._math_ops:common_reduction_strategy", _reduction, in_place=True, range="<2.10"),
        Wrap(f"{_OPS}._pointwise_ops:pointwise_strategy", _pointwise, in_place=True),
        Wrap(f"{_OPS}._pointwise_ops:list_pointwise_strategy", _pointwise, in_place=True),
        Wrap(
            "torch.distributed.tensor._dispatch:OpDispatcher.redistribute_local_args",
            _keep_scalars,
            range="<2.9",
        ),
    ),
    on_apply=forget_earlier_decisions,
    on_revert=forget_earlier_decisions,
    probe=Probe(_probe, [5.0, [4.0, 5.0]], ranks=2),
    changes_compiled_code=True,
)
