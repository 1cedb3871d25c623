"""The gradient through `to_local()` of a `Partial` DTensor is world-size times too large.

Torch takes each rank's gradient for a part of a sum, and adds them up. But every term of a sum has the whole
gradient.

We mend a tensor that goes back into `from_local`, straight or through a chain of up to 32 built-in ops. There
we know that each rank holds the whole gradient.

We keep torch's sum, with a warning, if the gradient comes from anywhere else: a rank's own loss, a hook, a
custom Function, or several uses. The ranks may then really hold parts, or the job may already divide by the
world size, and neither looks different from the fault at any later point. Pass
`grad_placements=[Replicate()]` to `to_local`, which is the default from 2.11.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered, unmended

_API = "torch.distributed.tensor._api"


def _summed_axes(placements: Any) -> list[int]:
    return [axis for axis, p in enumerate(placements) if p.is_partial() and p.reduce_op == "sum"]


def _sums_its_gradient(node: Any) -> bool:
    spec = getattr(node, "dtensor_spec", None)
    return spec is not None and not node.grad_placements and bool(_summed_axes(spec.placements))


def _mark_whole(original: Callable[..., Any], ctx: Any, grad_output: Any) -> Any:
    results = original(ctx, grad_output)
    axes = _summed_axes(ctx.previous_placement)
    if axes and not any(grad_output.placements[axis].is_partial() for axis in axes):
        from compat.patches.dtensor._whole_gradients import mark_on_its_way

        for node, _ in getattr(ctx, "next_functions", ()):
            mark_on_its_way(results[0], (ctx.previous_device_mesh, axes), node, _sums_its_gradient)
    return results


def _place_whole(original: Callable[..., Any], ctx: Any, grad_output: Any) -> Any:
    spec = ctx.dtensor_spec
    axes = [] if ctx.grad_placements else _summed_axes(spec.placements)
    if all(spec.mesh.size(axis) == 1 for axis in axes):
        return original(ctx, grad_output)
    from compat.patches.dtensor._whole_gradients import is_whole

    if not is_whole(grad_output, (spec.mesh, axes)):
        unmended(
            "dtensor_partial_gradient",
            "the gradient of to_local() on a Partial DTensor is summed over the ranks. If each rank holds "
            "all of it, as is usual, pass grad_placements with Replicate() in place of Partial()",
        )
        return original(ctx, grad_output)
    from torch.distributed.tensor import Replicate

    mattered("dtensor_partial_gradient", "the gradient of a Partial DTensor would have counted once per rank")
    given = ctx.grad_placements
    ctx.grad_placements = tuple(Replicate() if axis in axes else p for axis, p in enumerate(spec.placements))
    try:
        return original(ctx, grad_output)
    finally:
        ctx.grad_placements = given


def _probe() -> torch.Tensor:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh("cpu", (2,))
    x: Any = DTensor.from_local(torch.ones(1), mesh, [Shard(0)]).requires_grad_()
    total = x.sum()
    DTensor.from_local(total.to_local(), mesh, total.placements).full_tensor().backward()
    return x.grad.full_tensor()  # type: ignore[no-any-return]


PATCH = Patch(
    name="dtensor_partial_gradient",
    summary="The gradient through to_local() of a Partial DTensor counts once per rank",
    range=">=2.6,<2.11",
    upstream="https://github.com/pytorch/pytorch/issues/172932",
    edits=(
        Wrap(f"{_API}:_FromTorchTensor.backward", _mark_whole),
        Wrap(f"{_API}:_ToTorchTensor.backward", _place_whole),
    ),
    probe=Probe(_probe, [1.0, 1.0], ranks=2),
    changes_compiled_code=True,
)
