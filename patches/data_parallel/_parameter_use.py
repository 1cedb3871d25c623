"""How the ranks of an FSDP2 group learn which parameters any of them used.

If the group's last reduction found every trainable parameter used, each has a slot in the reduce-scatter, and
a flag for its use rides along. That takes no further collective, and only a rank that lacks a gradient waits
to read the flags.

Otherwise the ranks first all-reduce the flags alone, and the reduce-scatter holds just the parameters that
were used. So a parameter that is never used costs no memory or bandwidth.

All ranks choose alike: a parameter that none used is lacking on each, so each has read the flags.
"""

import collections
import functools
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches
from compat.patches.data_parallel._fsdp import (
    awaits_reduction,
    give_zero_gradient,
    has_gradient,
    has_real_peers,
    is_deferred,
)

# A group, and how many reductions it has made before in this backward.
Turn = tuple[Any, int]

# Before 2.15, gradients that add up in `reduce_dtype` are kept apart from `.grad`.
_UPCASTS_APART = torch_matches("<2.15")
_NAME_BITS = 16
# Each rank's part of the buffer stays aligned, which NCCL's fastest copies need.
_ALIGNMENT = 64
# Each of these is torch's own, and treats the buffer as opaque numbers.
_PLAIN_REDUCERS = {
    "_all_reduce_hook": (),
    "_all_reduce_comm": ("DefaultAllReduce",),
    "_prepare_reduce_scatter_inputs": ("_default_reduce_scatter_input_fn",),
    "_reduce_scatter_comm": (
        "DefaultReduceScatter",
        "ProcessGroupAllocReduceScatter",
        "SymmMemReduceScatter",
    ),
}


@dataclass
class _History:
    """What the groups of one model have reduced."""

    all_used: dict[Turn, list[Any]] = field(default_factory=dict)
    successors: dict[Turn | None, Turn] = field(default_factory=dict)
    reductions: collections.Counter[Any] = field(default_factory=collections.Counter)
    last_turn: Turn | None = None
    partial_backward: int | None = None


def _history(context: Any) -> _History:
    if not hasattr(context, "_compat_history"):
        context._compat_history = _History()
    return context._compat_history


def note_backward(group: Any) -> None:
    history, backward = _history(group.comm_ctx), torch._C._current_graph_task_id()
    # One rank may call `autograd.grad` alone, and FSDP2 then reduces nothing.
    if not torch.autograd._is_checkpoint_valid():
        history.partial_backward = backward
    elif history.partial_backward != backward:
        group._compat_ran_backward = True


def end_backward(context: Any) -> None:
    history = _history(context)
    history.reductions.clear()
    history.last_turn = None


@functools.cache
def _name_flags(name: str) -> list[bool]:
    """Two flags for each bit of a digest. Both of a pair are set only if ranks send different names."""
    public = [part for part in name.split(".") if not part.startswith("_")]  # without wrappers
    digest = zlib.crc32(".".join(public).encode())
    return [digest >> bit & 1 == value for value in (0, 1) for bit in range(_NAME_BITS)]


def _encode(group: Any, used: list[bool], dtype: torch.dtype) -> torch.Tensor:
    flags = _name_flags(group._module_fqn or "") + used
    padding = [False] * (-len(flags) % _ALIGNMENT)
    return torch.tensor(flags + padding, dtype=dtype, device="cpu").to(group.device, non_blocking=True)


def _decode(group: Any, reduced: torch.Tensor) -> list[bool]:
    """Waits for the current stream."""
    flags = [flag != 0 for flag in reduced.tolist()]
    if flags[: 2 * _NAME_BITS] != _name_flags(group._module_fqn or ""):
        raise RuntimeError(
            f"fsdp_experts_by_rank: this rank reduces gradients of {group._module_fqn or 'the root'}, and "
            "another rank those of a different module. Under FSDP2 all ranks must run the same sharded "
            "modules in the same order. Call fully_shard on a module that holds all the alternatives, not "
            "on each"
        )
    return flags[2 * _NAME_BITS :]


def _note_missing(parameter: Any) -> None:
    mattered("fsdp_experts_by_rank", f"only other ranks had a gradient for {parameter._param_fqn}")


def _give_zeros(group: Any, parameters: list[Any]) -> None:
    is_upcast = _UPCASTS_APART and any(p.unsharded_accumulated_grad is not None for p in group.fsdp_params)
    for parameter in parameters:
        give_zero_gradient(parameter)
        if is_upcast:
            parameter.to_accumulated_grad_if_needed()


def _awaits_all_reduce(group: Any, parameter: Any) -> bool:
    if group._partial_reduce_output is None:
        return False
    layout = getattr(group, "_partial_reduce_output_layout", ())  # from 2.15
    return parameter in layout or is_deferred(parameter, group._partial_reduce_output)


def _ask_first(group: Any, process_groups: list[Any], *, ends_sum: bool) -> list[Any]:
    """Returns the parameters that any rank used."""
    parameters = group.fsdp_params
    used_here = [has_gradient(p) or (ends_sum and _awaits_all_reduce(group, p)) for p in parameters]
    # On this stream the host waits for the reduction before, while this group's backward still runs.
    with group.device_handle.stream(group.comm_ctx.reduce_scatter_stream):
        flags = _encode(group, used_here, torch.uint8)
        for process_group in process_groups:
            dist.all_reduce(flags, dist.ReduceOp.MAX, process_group)
        used_anywhere = _decode(group, flags)
    used = []
    for parameter, here, anywhere in zip(parameters, used_here, used_anywhere, strict=False):
        if anywhere:
            used.append(parameter)
            if not here:
                _note_missing(parameter)
    _give_zeros(group, [parameter for parameter in used if not has_gradient(parameter)])
    return used


class _StandIn:
    """Takes a slot of the reduction for an `FSDPParam`, and keeps the result from it and from its hooks."""

    def __init__(self, parameter: Any, gradient: torch.Tensor | None) -> None:
        self.parameter, self.sharded_param = parameter, types.SimpleNamespace(grad=gradient)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parameter, name)

    def hand_over(self) -> None:
        shard = self.parameter.sharded_param
        shard.grad = self.sharded_param.grad
        for hook in (shard._post_accumulate_grad_hooks or {}).values():
            hook(shard)


class _FlagSlot(_StandIn):
    """The last slot. FSDP2 calls `to_sharded_dtensor` with the reduced flags, on their own stream."""

    fsdp_placement = Shard(0)
    contiguous_sharded_stride = (1,)
    offload_to_cpu = needs_nonzero_dim_padding = False

    def __init__(self, neighbour: Any, size: torch.Size, receive: Callable[[torch.Tensor], None]) -> None:
        super().__init__(neighbour, None)
        self.sharded_size = self.padded_sharded_param_size = size
        self.to_sharded_dtensor = receive


@dataclass
class _FlaggedReduction:
    group: Any
    turn: Turn
    lacking: set[Any]
    is_in_new_order: bool

    def add_flags(self, parameters: list[Any], gradients: list[torch.Tensor]) -> list[Any]:
        slots = [_StandIn(p, p.sharded_param.grad) if p in self.lacking else p for p in parameters]
        flags = _encode(self.group, [p not in self.lacking for p in parameters], gradients[-1].dtype)
        gradients.append(flags.repeat(getattr(self.group.mesh_info, "shard_mesh_size", 1)))
        return [*slots, _FlagSlot(parameters[-1], flags.shape, functools.partial(self._receive, slots))]

    def _receive(self, slots: list[Any], flags: torch.Tensor) -> None:
        # Ranks that ran the same modules last time can only differ if one of them changes its order.
        if not self.lacking and not self.is_in_new_order:
            return
        for slot, is_used in zip(slots, _decode(self.group, flags), strict=False):
            if not is_used:
                _history(self.group.comm_ctx).all_used.pop(self.turn, None)
            elif isinstance(slot, _StandIn):
                _note_missing(slot.parameter)
                slot.hand_over()


def add_flags(parameters: list[Any], gradients: list[torch.Tensor]) -> list[Any]:
    """The slots of a reduction. If flags ride along, they are appended to `gradients`."""
    for parameter in parameters:
        if reduction := vars(parameter).pop("_compat_reduction", None):
            return reduction.add_flags(parameters, gradients)
    return parameters


def _can_carry_flags(group: Any) -> bool:
    """Not in a sum that HSDP keeps for later, nor in a buffer that the user's code sees."""
    for attribute, names in _PLAIN_REDUCERS.items():
        reducer = getattr(group, attribute, None)
        if reducer is not None and getattr(reducer, "__name__", type(reducer).__name__) not in names:
            return False
    return group._partial_reduce_output is None


def _host_can_read(group: Any) -> bool:
    is_captured = group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not is_captured and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None


def _is_trainable(parameter: Any) -> bool:
    whole = getattr(parameter, "_unsharded_param", None)
    return whole is not None and (whole.requires_grad or has_gradient(parameter))


def agree_on_gradients(group: Any) -> None:
    """Before a reduction, make sure that every rank packs the same parameters."""
    replicas = getattr(group.mesh_info, "replicate_process_group", None)
    ends_sum = group.all_reduce_grads or replicas is None
    if not awaits_reduction(group) and not (ends_sum and group._partial_reduce_output is not None):
        return
    group._compat_ran_backward = not ends_sum
    trainable = [p for p in group.fsdp_params if _is_trainable(p) or _awaits_all_reduce(group, p)]
    shards = group._reduce_scatter_process_group if hasattr(group.mesh_info, "shard_mesh_size") else None
    candidates = [shards, replicas] if ends_sum else [shards]
    process_groups = [each for each in candidates if each is not None and has_real_peers(each)]
    if not trainable or not process_groups or not _host_can_read(group):
        return
    if not ends_sum:
        _ask_first(group, process_groups, ends_sum=False)
        return
    history = _history(group.comm_ctx)
    turn = (group, history.reductions[group])
    is_in_new_order = history.successors.get(history.last_turn) != turn
    history.reductions[group] += 1
    history.successors[history.last_turn] = turn
    history.last_turn = turn
    if history.all_used.get(turn) == trainable and _can_carry_flags(group):
        lacking = [parameter for parameter in trainable if not has_gradient(parameter)]
        _give_zeros(group, lacking)
        trainable[0]._compat_reduction = _FlaggedReduction(group, turn, set(lacking), is_in_new_order)
    elif _ask_first(group, process_groups, ends_sum=True) == trainable:
        history.all_used[turn] = trainable
    else:
        history.all_used.pop(turn, None)
