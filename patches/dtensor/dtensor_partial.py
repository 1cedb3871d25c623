"""A `Partial` DTensor has a wrong norm or cast, `x + 1` adds the world size, or a write in place is lost.

DTensor runs some ops on each rank's part and reduces afterwards, though the op and the pending reduction do
not commute. An in-place op that does reduce first changes only the reduced copy.

| Op | Wrong on torch | With the patch |
|---|---|---|
| Norms, maxima, `any` and `all` | 2.6 to 2.9; `any` to 2.13 | Reduces first |
| A cast to an integer or to `bool` | 2.6 to 2.11 | Reduces first |
| `x + 1` and `x.add_(1)` on a sum | 2.6 to 2.10 | Each rank adds its share, with no collective |
| `fill_` on a sum | All | Each rank writes its share |
| Other writes in place | 2.6 to 2.9; `_foreach` ops to 2.11 | Changes the tensor, which stays `Partial` |
| A write that could make a pending norm negative, such as `norm.mul_(-1)` | 2.6 to 2.10 | Raises |
| `all` over shards, which is true if it holds on any rank | 2.6 to 2.9 | Must hold on every rank |
| `x**3` after `x**2`, which reuses the first scalar | 2.6 to 2.8 | Uses each call's own scalar |

The other writes include `div_`, `clamp_`, `copy_` and the clipping of `Partial` gradients. Later releases
refuse most of them. The last row holds for any elementwise op that reduces first.

- An op that reduces first is a collective, as in the releases that mend it, so every rank must call it. No
  rank can work out such a result from its own part. To log that part on one rank, call `.to_local()` first.
- `sum(dtype=...)` with an integer type still casts each rank's part. DTensor makes one decision for all
  dtypes of a sum, and the others must stay free of a collective. Write `x.long().sum()`.
- Apply the patch before the first backward. DTensor caches its decisions for each thread, and only the
  applying thread's cache is cleared.
- Stock torch adds the 1e-6 of gradient clipping to each rank's norm, so a patched job that clips can differ
  from it in its last digits. On 2.10 so can a pending norm times a number, which reduces first.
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
