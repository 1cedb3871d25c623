"""A mean or a cross-entropy over a DTensor's sharded rows is wrong or NaN, though its gradients are right.

Torch takes the mean of the ranks' means, even if they hold different counts. We weight each rank's mean by
its share:

- For `mean` over rows that do not divide evenly, up to 2.9, the shapes give the share. There is no
  collective, so one rank may take such a mean alone.
- For `cross_entropy` and `nll_loss` with ignored targets or class weights, we all-reduce the count, which is
  one number. So every rank must compute such a loss, as in the releases that mend it. With equal counts the
  factor is exactly 1.

Either mean is still to be reduced, so read it with `.full_tensor()`. Torch would undo the second fix on
leaving a `loss_parallel` block, and `loss_parallel_gradient` keeps it on.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches
from compat.patches import _dtensor

_AVERAGES_UNEVEN_ROWS = torch_matches("<2.10")


def _is_uneven(spec: Any, dim: int) -> bool:
    ranks = math.prod(spec.mesh.size(axis) for axis, p in enumerate(spec.placements) if p.is_shard(dim))
    return bool(spec.shape[dim] % ranks)


# An in-place wrapper gets every argument by position, and 2.6 has the mesh in front.
def _note_uneven_rows(original: Callable[..., Any], *args: Any) -> Any:
    *_, operand, dims, _, is_linear, reduction = args
    if is_linear and reduction == "avg" and _AVERAGES_UNEVEN_ROWS:
        specs = [choice.output_spec for choice in operand.strategies]
        if any(_is_uneven(spec, dim) for spec in specs if spec.ndim for dim in dims):
            mattered("dtensor_mean", "a mean over unevenly sharded rows would have been a mean of means")
    return original(*args)


def _weight_by_rows(op: Any, args: Any, kwargs: Any) -> Any:
    rows, mean = args[0], _dtensor.run_unhandled(op, args, kwargs)
    placements = enumerate(zip(rows.placements, mean.placements, strict=True))
    averaged = {axis: old.dim for axis, (old, new) in placements if old.is_shard() and new.is_partial()}
    dims, mesh = set(averaged.values()), mean.device_mesh
    if mesh.get_coordinate() is None or not any(_is_uneven(rows._spec, dim) for dim in dims):
        return mean
    own, total = (math.prod(each.shape[dim] for dim in dims) for each in (rows._local_tensor, rows))
    if own:
        mean._local_tensor.mul_(own * math.prod(map(mesh.size, averaged)) / total)
    elif total:
        mean._local_tensor.zero_()  # the mean of no rows is NaN
    return mean


@_dtensor.never_compiled
def _weight_by_count(op: Any, args: Any, kwargs: Any) -> Any:
    from torch.distributed import _functional_collectives as collectives

    loss, count = _dtensor.run_unhandled(op, args, kwargs)
    mesh = loss.device_mesh
    axes = [axis for axis, p in enumerate(loss.placements) if p.is_partial() and p.reduce_op == "avg"]
    ranks = math.prod(map(mesh.size, axes))
    if ranks == 1 or mesh.get_coordinate() is None:
        return loss, count
    total = own = count._local_tensor.to(torch.promote_types(count.dtype, torch.float32))
    for axis in axes:
        total = collectives.wait_tensor(collectives.all_reduce(total, "sum", (mesh, axis)))
    # Only where looking waits for no device.
    if type(own) is torch.Tensor and own.is_cpu and not torch.isclose(own * ranks, total):
        mattered("dtensor_mean", "a loss over sharded rows would have been a mean of the ranks' means")
    mean = loss._local_tensor.masked_fill(own == 0, 0)  # the mean of no rows is NaN
    weighted = (mean * (own * ranks / total)).to(loss.dtype)
    return type(loss)(weighted, loss._spec, requires_grad=False), count


def _start() -> None:
    aten = torch.ops.aten
    _dtensor.forget_earlier_decisions()
    _dtensor.add_handler([aten.nll_loss_forward.default, aten.nll_loss2d_forward.default], _weight_by_count)
    if _AVERAGES_UNEVEN_ROWS:
        _dtensor.add_handler([aten.mean.default, aten.mean.dim, aten.mean.out], _weight_by_rows)


def _stop() -> None:
    _dtensor.remove_handler(_weight_by_count)
    _dtensor.remove_handler(_weight_by_rows)


def _probe() -> list[torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))

    def rows(values: Any) -> Any:
        return distribute_tensor(torch.tensor(values), mesh, [Shard(0)])

    loss: Any = torch.nn.functional.nll_loss(rows([[-9.0], [0.0], [-1.0], [-2.0]]), rows([0, -100, 0, 0]))
    return [rows([1.0, 2.0, 9.0]).mean().full_tensor(), loss.full_tensor()]


PATCH = Patch(
    name="dtensor_mean",
    summary="A mean or a cross-entropy over a DTensor's sharded rows is a mean of the ranks' means",
    range=">=2.6,<2.14",
    upstream="https://github.com/pytorch/pytorch/issues/162692",
    edits=(
        Wrap(
            "torch.distributed.tensor._ops._math_ops:common_reduction_strategy",
            _note_uneven_rows,
            in_place=True,
        ),
    ),
    on_apply=_start,
    on_revert=_stop,
    probe=Probe(_probe, [4.0, 4.0], ranks=2),
    probe_needs=("gloo_avg_functional",),
    changes_compiled_code=True,
)
