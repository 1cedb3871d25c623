"""While FSDP2 keeps a module gathered, `parameters()` gives copies, and a job takes them for the weights."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from compat._engine.outcomes import mattered, unmended


def versions(group: Any) -> list[int]:
    copies = [parameter._unsharded_param for parameter in group.fsdp_params]
    return [0 if copy.is_inference() else copy._version for copy in copies]


def warn_of_lost_write() -> None:
    unmended(
        "fsdp_stale_weights",
        "FSDP2 drops a write to the gathered copies that parameters() gives after a forward. If it was meant "
        "to last, write to the shards, taken before the first forward",
    )


@torch.no_grad()
def write_back(parameter: Any) -> None:
    """Put this rank's part of an `FSDPParam`'s copy into its shard."""
    shard = parameter.sharded_param._local_tensor
    whole = getattr(parameter._unsharded_param, "_local_tensor", parameter._unsharded_param)
    if not shard.numel() or hasattr(shard, "fsdp_pre_all_gather"):  # an extension has its own format
        return
    # A change that the job has since undone would leave its rounding in the shard.
    if whole.dtype != shard.dtype:
        return warn_of_lost_write()
    ranks, rank = (
        getattr(parameter.mesh_info, "shard_mesh_size", 1),
        getattr(parameter.mesh_info, "shard_mesh_rank", 0),
    )
    part = whole.chunk(ranks, parameter.fsdp_placement.dim)[rank].to(shard.device)
    shard.data.copy_(part)
    mattered("fsdp_stale_weights", "FSDP2 would have lost a write to weights that a forward left gathered")


def guard_optimizer(optimizer: Any, groups: Iterable[Any]) -> None:
    """Have the optimizer's steps check the copies among its newest parameters."""
    held = set(map(id, optimizer.param_groups[-1]["params"]))
    parameters = [p for group in groups for p in group.fsdp_params if hasattr(p, "_unsharded_param")]
    if copied := [parameter for parameter in parameters if id(parameter._unsharded_param) in held]:
        optimizer.register_step_pre_hook(functools.partial(_refuse_empty_step, copied))


def _refuse_empty_step(copied: list[Any], optimizer: Any, args: Any, kwargs: Any) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in copied:
        copy, shard = parameter._unsharded_param, parameter.sharded_param
        if id(copy) in held and id(shard) not in held and copy.grad is None and shard.grad is not None:
            raise RuntimeError(
                f"fsdp_stale_weights: this optimizer holds FSDP2's gathered copy of {parameter._param_fqn}, "
                "which gets no gradient, so it would never train. Make the optimizer before the first "
                "forward, or after calling reshard() on each sharded module"
            )
