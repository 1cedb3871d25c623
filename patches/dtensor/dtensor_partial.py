"""Ops on a `Partial` DTensor go wrong: norms, maxima, casts, added scalars, and writes in place.

DTensor runs some ops on each rank's part and reduces afterwards, though the op and the pending reduction do
not commute. For those we take the path of any non-linear op, which reduces first. A scalar that is added to a
sum, or that fills it, needs no collective: each rank takes its share.

`all` over shards is left with a product pending, and a cast of truth values with a maximum.

An in-place op on that path changes only the reduced copy. We move the reduced value into the tensor first.

Before 2.9 the path also reuses the scalars of the first such call. We put the caller's back, or `x**3` after
`x**2` would be the square.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches
from compat.patches._dtensor import forget_earlier_decisions, never_compiled

_OPS = "torch.distributed.tensor._ops"
_PROPAGATOR = "torch.distributed.tensor._sharding_prop:ShardingPropagator"
_REUSES_SCALARS = torch_matches("<2.9")


# An in-place wrapper gets every argument by position, and 2.6 has the mesh in front.
def _reduction(original: Callable[..., Any], *args: Any) -> Any:
    from compat.patches.dtensor._partial_rules import reduction_commutes

    *mesh, operand, dims, keep_dim, is_linear, reduction = args
    if is_linear and not reduction_commutes(operand, reduction):
        is_linear = False
        mattered("dtensor_partial", "a reduction would have run on each rank's part of a Partial DTensor")
    return original(*mesh, operand, dims, keep_dim, is_linear, reduction)


def _pointwise(original: Callable[..., Any], *args: Any) -> Any:
    from compat.patches.dtensor._partial_rules import pointwise_commutes

    *mesh, schema, linearity = args
    return original(*mesh, schema, linearity if pointwise_commutes(schema) else False)


@never_compiled
def _decide(original: Callable[..., Any], self: Any, op_schema: Any) -> Any:
    from compat.patches.dtensor._partial_rules import revise

    return revise(lambda schema: original(self, schema), op_schema)


def _scale_norms_locally(original: Callable[..., None], self: Any, op_info: Any) -> None:
    original(self, op_info)
    if op_info.output_sharding.needs_redistribute:
        from compat.patches.dtensor._partial_rules import keep_norm_pending

        keep_norm_pending(op_info)


@never_compiled
def _prepare_parts(
    original: Callable[..., None], op_info: Any, suggested_input_schema: Any, *args: Any
) -> None:
    from compat.patches.dtensor._partial_writes import after_redistribution, keep_scalars

    given = list(op_info.local_args)
    original(op_info, suggested_input_schema, *args)
    if _REUSES_SCALARS:
        keep_scalars(op_info, given)
    after_redistribution(op_info, given, suggested_input_schema)


def _probe() -> list[torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    local = torch.tensor([[3.0, 0.0], [0.0, 4.0]])[torch.distributed.get_rank()]
    mesh = init_device_mesh("cpu", (2,))
    # Not a clone of the first, which some releases reduce.
    total, to_fill = (DTensor.from_local(local.clone(), mesh, [Partial()]) for _ in range(2))
    results: list[Any] = [torch.linalg.vector_norm(total), total + 1, to_fill.fill_(2)]
    return [result.full_tensor() for result in results]


PATCH = Patch(
    name="dtensor_partial",
    summary="A Partial DTensor gives a wrong norm or cast, counts a scalar once per rank, or loses a write",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/149768",
    # In place, since DTensor's table of strategies holds these functions.
    edits=(
        Wrap(f"{_OPS}._math_ops:common_reduction_strategy", _reduction, in_place=True, range="<2.10"),
        Wrap(f"{_OPS}._pointwise_ops:pointwise_strategy", _pointwise, in_place=True, range="<2.11"),
        Wrap(f"{_OPS}._pointwise_ops:list_pointwise_strategy", _pointwise, in_place=True, range="<2.11"),
        Wrap(f"{_PROPAGATOR}.propagate_op_sharding_non_cached", _decide, in_place=True),
        Wrap(f"{_PROPAGATOR}.propagate", _scale_norms_locally, range="==2.9.*"),
        Wrap("torch.distributed.tensor._dispatch:OpDispatcher.redistribute_local_args", _prepare_parts),
    ),
    on_apply=forget_earlier_decisions,
    on_revert=forget_earlier_decisions,
    probe=Probe(_probe, [5.0, [4.0, 5.0], [2.0, 2.0]], ranks=2),
    changes_compiled_code=True,
)
