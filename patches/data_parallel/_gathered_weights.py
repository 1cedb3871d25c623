"""The weights that FSDP2 keeps gathered: whether they are stale, and which backward still needs them."""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches
from compat.patches.data_parallel import _gathered_copies, _meeting
from compat.patches.data_parallel._fsdp import differentiable_tensors, has_real_peers, is_in_backward
from compat.patches.data_parallel._shard_writes import ShardWatch

# On the CPU, a gather of 2.6 counts as a change of the weights that autograd has saved.
_GATHER_BUMPS_VERSIONS = torch_matches("<2.7")


@dataclass(eq=False)
class _Gathered:
    """The result of one gather of a group."""

    shards: ShardWatch
    # The forwards that used it and may yet be differentiated.
    users: "weakref.WeakSet[_Forward]" = field(default_factory=weakref.WeakSet)
    # Each tensor's values and version, if another gather has overwritten them while there were users.
    copy: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    has_served: bool = False
    # A job that has called `unshard()` knows that it writes to copies.
    was_asked_for: bool = False
    # The parameters' versions after a forward that needs no reduction, and those that were written since.
    versions: list[int] = field(default_factory=list)
    written: set[Any] = field(default_factory=set)


@dataclass(eq=False)
class _Forward:
    """One call of the outermost sharded module. Its outputs' autograd nodes keep it alive."""

    weights: dict[Any, _Gathered] = field(default_factory=dict)


_gathered: "weakref.WeakKeyDictionary[Any, _Gathered]" = weakref.WeakKeyDictionary()
# These number the groups of each process group, alike on all its ranks, which gather in the same order.
_counters: "weakref.WeakKeyDictionary[Any, Iterator[int]]" = weakref.WeakKeyDictionary()


def _name(group: Any) -> str:
    return group._module_fqn or "the root module"


def _peers(group: Any) -> Any:
    process_group = getattr(group.mesh_info, "shard_process_group", None)
    return process_group if process_group is not None and has_real_peers(process_group) else None


def _is_any_stale() -> bool:
    return any(gathered.shards.is_written for gathered in _gathered.values())


def begin_gather(group: Any) -> None:
    if group.is_sharded and (peers := _peers(group)) is not None:
        _meeting.name_this_run(peers)


def leave_meetings(process_group: Any) -> None:
    _meeting.leave(None if process_group is torch.distributed.group.WORLD else process_group)


def watch(group: Any) -> None:
    if group not in _gathered and (not group.is_sharded or group._all_gather_result is not None):
        _gathered[group] = _Gathered(ShardWatch([p.sharded_param for p in group.fsdp_params]))
        if not hasattr(group, "_compat_number") and (peers := _peers(group)) is not None:
            group._compat_number = next(_counters.setdefault(peers, itertools.count()))


def watch_after_unshard(group: Any) -> None:
    watch(group)
    if gathered := _gathered.get(group):
        gathered.was_asked_for = True
        _answer_peers(group)


def _answer_peers(group: Any) -> None:
    if (peers := _peers(group)) is not None:
        _meeting.answer_in_background(peers, _is_any_stale)


def watch_after_forward(group: Any) -> None:
    trains = torch.is_grad_enabled() and any(p.sharded_param.requires_grad for p in group.fsdp_params)
    earlier = _gathered.get(group)
    # Weights that outlast a whole forward are not just waiting for their backward.
    if not is_in_backward() and (not trains or (earlier and earlier.has_served)):
        _answer_peers(group)
    watch(group)
    _gathered[group].has_served = True
    if not trains and group.is_unsharded and not is_in_backward():
        _gathered[group].versions = _gathered_copies.versions(group)
    if forward := getattr(group.comm_ctx, "_compat_forward", None):
        forward.weights[group] = _gathered[group]


def _note_written_copies(group: Any, gathered: _Gathered) -> None:
    if gathered.versions and not gathered.was_asked_for:
        states = zip(group.fsdp_params, gathered.versions, _gathered_copies.versions(group), strict=True)
        gathered.written.update(parameter for parameter, before, now in states if before != now)


def keep_written_copies(group: Any) -> None:
    """Runs before the gathered weights are freed."""
    if (gathered := _gathered.get(group)) and group.is_unsharded:
        _note_written_copies(group, gathered)
        if gathered.written and not gathered.shards.is_written:
            for parameter in gathered.written:
                _gathered_copies.write_back(parameter)


def drop_written_copies(group: Any) -> None:
    """A job calls `reshard()` to be rid of a trial write."""
    if (gathered := _gathered.get(group)) and group.is_unsharded:
        _note_written_copies(group, gathered)
        if gathered.written:
            _gathered_copies.warn_of_lost_write()
        gathered.versions, gathered.written = [], set()


def guard_optimizer(optimizer: Any) -> None:
    if _gathered and hasattr(optimizer, "_optimizer_step_pre_hooks"):
        _gathered_copies.guard_optimizer(optimizer, list(_gathered))


def stop_watching(group: Any) -> None:
    if gathered := _gathered.pop(group, None):
        gathered.shards.stop()


def stop() -> None:
    for group in list(_gathered):
        stop_watching(group)
    _meeting.stop_answering()


def begin_forward(context: Any) -> None:
    if not is_in_backward():
        context._compat_forward, context._compat_differentiated = _Forward(), None


def mark_outputs(context: Any, output: Any) -> None:
    forward = getattr(context, "_compat_forward", None)
    if forward and forward.weights and not is_in_backward():
        nodes: list[Any] = [t.grad_fn for t in differentiable_tensors([output]) if t.grad_fn is not None]
        for node in nodes:
            node.metadata.setdefault(_node_key(context), forward)
        for gathered in forward.weights.values() if nodes else ():
            gathered.users.add(forward)


def _node_key(context: Any) -> str:
    return f"compat_forward_{id(context)}"


def _tensors(group: Any) -> list[torch.Tensor]:
    return [t for p in group.fsdp_params for t in (*p.all_gather_outputs, *p._unsharded_inner_tensors)]


def _keep_for_users(group: Any, gathered: _Gathered) -> None:
    if gathered.users and not gathered.copy and group.is_unsharded:
        gathered.copy = [(tensor.detach().clone(), tensor._version) for tensor in _tensors(group)]


def drop_if_stale(group: Any) -> None:
    gathered = _gathered.get(group)
    if gathered is None or is_in_backward():
        return
    _note_written_copies(group, gathered)
    gathered.versions = []  # what a forward itself writes is left to torch
    if group.is_sharded and group._all_gather_result is None:  # a backward has dropped its prefetch
        stop_watching(group)
    elif gathered.shards.is_written:
        if gathered.written:
            raise RuntimeError(
                f"fsdp_stale_weights: both the shards of {_name(group)} and their gathered copies were "
                "written, and one of the writes would be lost. After a forward with no backward, "
                "parameters() gives the copies: take the shards before the first forward, and write to those"
            )
        _meet_peers(group)
        _keep_for_users(group, gathered)
        group.wait_for_unshard()
        group._to_sharded()
        mattered("fsdp_stale_weights", "FSDP2 would have used gathered weights whose shards had changed")


def _meet_peers(group: Any) -> None:
    """Each group meets by itself, since ranks that have come from different calls may part again."""
    peers, synchronize = _peers(group), group.device_handle.synchronize
    if peers is not None and not _meeting.meet(peers, str(group._compat_number), synchronize):
        raise RuntimeError(
            f"fsdp_stale_weights: the shards of {_name(group)} were written after "
            "FSDP2 gathered them, and other ranks have not come to gather them again. Make the write and "
            "the next forward on every rank. If only this rank is to run the module, call unshard() on it "
            "on every rank after the write"
        )


def begin_backward(context: Any) -> None:
    """Runs when a backward reaches an output of any sharded module."""
    node: Any = torch._C._current_autograd_node()
    if node is None or (forward := node.metadata.get(_node_key(context))) is None:
        return
    differentiated = getattr(context, "_compat_differentiated", None)
    if differentiated and differentiated() is forward and not any(g.users for g in forward.weights.values()):
        return
    context._compat_differentiated = weakref.ref(forward)
    is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
    for group, gathered in forward.weights.items():
        if is_last_use:
            gathered.users.discard(forward)
        restore_for_backward(group)


def restore_for_backward(group: Any) -> None:
    """Put back the weights that the forward used, if they have been gathered anew since."""
    differentiated = getattr(group.comm_ctx, "_compat_differentiated", None)
    forward = differentiated and differentiated()
    old, current = forward and forward.weights.get(group), _gathered.get(group)
    if not old or not old.copy or old is current or not group.is_unsharded or not is_in_backward():
        return
    if current:
        _keep_for_users(group, current)
        current.shards.stop()
    for tensor, (values, version) in zip(_tensors(group), old.copy, strict=True):
        tensor.data.copy_(values)
        if _GATHER_BUMPS_VERSIONS:
            torch._C._autograd._unsafe_set_version_counter(tensor, version)  # type: ignore[arg-type]
    old.shards.saw_op = True  # so that no later forward uses them
    _gathered[group] = old
