"""On gloo, a functional reduce-scatter sums when asked to average, and so does DTensor's `Partial("avg")`.

This is the fault of `gloo_avg`, on the path that DTensor and compiled code take, which reaches gloo from C++.
It is a patch of its own because that path lives in a module which many jobs never import.

We mend it in the same way and with the same limits. Before 2.8 that includes the average of the functional
all-reduce.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_MODULE = "torch.distributed._functional_collectives"


def _place_on_gloo(group_name: str, device_type: str) -> tuple[int, int]:
    """This rank and the size of the group; a size of 0 if the group is not on gloo."""
    from compat.patches.dtensor._gloo import runs_on_gloo

    group = torch.distributed.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    return (group.rank(), group.size()) if runs_on_gloo(group, device_type) else (0, 0)


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo.
_place_on_gloo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _honour_op(
    original: Callable[..., Any], self: Any, reduceOp: str, scatter_dim: int, group: Any, tag: str = ""
) -> Any:
    if reduceOp.lower() == "sum":
        return original(self, reduceOp, scatter_dim, group, tag)
    collectives = torch.distributed._functional_collectives
    rank, ranks = _place_on_gloo(collectives._resolve_group_name(group, tag), self.device.type)
    if not ranks or self.size(scatter_dim) % ranks:  # torch reports the uneven split
        return original(self, reduceOp, scatter_dim, group, tag)
    if ranks > 1:
        mattered(
            "gloo_avg_functional", "a reduce-scatter on gloo would have summed, whatever it was asked for"
        )
    if reduceOp.lower() == "avg":
        from compat.patches.dtensor._gloo import mean_from_sum

        return mean_from_sum(original(self, "sum", scatter_dim, group, tag), ranks)
    size = self.size(scatter_dim) // ranks
    return collectives.all_reduce(self, reduceOp, group, tag).narrow(scatter_dim, rank * size, size).clone()


def _honour_op_coalesced(
    original: Callable[..., Any], inputs: Any, reduceOp: str, scatter_dim: Any, group: Any, tag: str = ""
) -> Any:
    collectives = torch.distributed._functional_collectives
    if reduceOp.lower() != "sum" and inputs and len(inputs) == len(scatter_dim):
        _, ranks = _place_on_gloo(collectives._resolve_group_name(group, tag), inputs[0].device.type)
        if ranks:
            return [
                collectives.reduce_scatter_tensor(inputs[index], reduceOp, dim, group, tag)
                for index, dim in enumerate(scatter_dim)
            ]
    return original(inputs, reduceOp, scatter_dim, group, tag)


def _average_by_sum(original: Callable[..., Any], self: Any, reduceOp: str, group: Any, tag: str = "") -> Any:
    if reduceOp.lower() == "avg":
        collectives = torch.distributed._functional_collectives
        _, ranks = _place_on_gloo(collectives._resolve_group_name(group, tag), self.device.type)
        if ranks:
            from compat.patches.dtensor._gloo import mean_from_sum

            return mean_from_sum(original(self, "sum", group, tag), ranks)
    return original(self, reduceOp, group, tag)


def _probe() -> float:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    local = torch.full((2,), torch.distributed.get_rank() + 1.0)
    mean = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Partial("avg")])
    return mean.redistribute(placements=[Shard(0)]).to_local().item()


PATCH = Patch(
    name="gloo_avg_functional",
    summary="On gloo, DTensor and compiled reduce-scatters sum when asked to average",
    range=">=2.6,<2.9",
    upstream="https://github.com/pytorch/pytorch/pull/149781",
    edits=(
        Wrap(f"{_MODULE}:reduce_scatter_tensor", _honour_op, in_place=True),
        Wrap(f"{_MODULE}:reduce_scatter_tensor_coalesced", _honour_op_coalesced, in_place=True),
        Wrap(f"{_MODULE}:all_reduce", _average_by_sum, in_place=True, range="<2.8"),
    ),
    probe=Probe(_probe, 1.5, ranks=2),
    changes_compiled_code=True,
)
