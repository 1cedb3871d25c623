"""Under FSDP2, an EMA teacher never moves, or an optimizer step is lost after an evaluation.

The root, and any module with `reshard_after_forward=False`, stays gathered until a backward, and FSDP2 goes
on using those weights when their shards change. The same goes for weights that were prefetched, gathered by
`unshard()`, or kept after a backward. Meanwhile `parameters()` gives the gathered copies, not the shards.

We watch the shards of such weights, and the next forward gathers again if they were written: by an optimizer
step, by any in-place op, or through `.data` or `to_local()`. With no write there is no collective, so one
rank may run the module alone. While a module is gathered:

- If only some ranks run the forward after a write, the result is right when the others' next collective is
  the same gather, and an error otherwise. To sample on one rank, first call `unshard()` on all.
- If only some ranks write to `to_local()`, those get an error at their next forward.
- If a write and a forward come between another forward and its backward, that backward gets a copy of the old
  weights, which takes their memory once more.
- A write to the copies that a frozen or `no_grad` forward left reaches the shards. It is dropped after
  `unshard()`, as on stock torch. It is dropped with a warning at `reshard()` and under mixed precision, where
  a trial write that the job undoes looks the same.
- A write to both the shards and the copies is an error at the next forward.
- An optimizer that was made from the copies raises at its first step.

Before they gather again, the ranks wait for each other in the process group's store, at about six requests
each. A daemon thread named `compat-meeting` answers for a rank that has gone on to another collective. It
starts once weights stay gathered with no backward due. While any weights stay gathered, each in-place op on a
DTensor takes more host time.

Two faults remain:

- A write through `.data` of a plain tensor, such as a gathered copy or `to_local()`, leaves no trace in
  torch. Write to the sharded DTensors, taken before the first forward.
- A module that reshards after its forward gathers again for the backward, which so sees any write in between.
  As on stock torch, nothing raises: without a copy of the old weights, a write that the job has undone looks
  the same.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.data_parallel._fsdp_probe import ones_linear, shard

_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_HELPER = "compat.patches.data_parallel._gathered_weights"


def _gathered_weights() -> Any:
    from compat.patches.data_parallel import _gathered_weights

    return _gathered_weights


def _begin_forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and self._state_ctx.iter_forward_root is self:
        _gathered_weights().begin_forward(self._comm_ctx)
    return result


def _gather_again_if_written(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return original(self, *args, **kwargs)
    _gathered_weights().drop_if_stale(self)
    _gathered_weights().begin_gather(self)
    original(self, *args, **kwargs)
    phase = self._training_state.name
    if phase == "IDLE":
        _gathered_weights().watch_after_unshard(self)
    elif phase == "PRE_BACKWARD" and not self.reshard_after_backward:
        _gathered_weights().watch(self)


def _watch_prefetched(original: Callable[..., None], target_fsdp_param_group: Any, pass_type: str) -> None:
    original(target_fsdp_param_group, pass_type)
    if pass_type == "forward" and not torch.compiler.is_dynamo_compiling():
        _gathered_weights().watch(target_fsdp_param_group)


def _watch_if_left_gathered(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(self, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and not self.is_sharded:
        _gathered_weights().watch_after_forward(self)
    return output


def _mark_outputs(original: Callable[..., Any], self: Any, output: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        _gathered_weights().mark_outputs(self._comm_ctx, output)
    return original(self, output)


def _begin_backward(original: Callable[..., Any], self: Any, grad: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        _gathered_weights().begin_backward(self._comm_ctx)
    return original(self, grad)


def _restore_for_backward(original: Callable[..., None], self: Any) -> None:
    original(self)
    if not torch.compiler.is_dynamo_compiling():
        _gathered_weights().restore_for_backward(self)


def _stop_watching(original: Callable[..., None], self: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return original(self)
    _gathered_weights().keep_written_copies(self)
    original(self)
    if self._all_gather_result is None:
        _gathered_weights().stop_watching(self)


def _drop_writes_if_asked(original: Callable[..., None], self: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and self._training_state.name == "IDLE":
        _gathered_weights().drop_written_copies(self)
    original(self)


def _leave_meetings(original: Callable[..., None], group: Any = None) -> None:
    if _HELPER in sys.modules:
        _gathered_weights().leave_meetings(group)
    original(group)


def _guard_optimizer(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and _HELPER in sys.modules:
        _gathered_weights().guard_optimizer(self)


def _stop() -> None:
    if _HELPER in sys.modules:
        _gathered_weights().stop()


def _probe() -> torch.Tensor:
    teacher = shard(ones_linear())
    shards = list(teacher.parameters())
    with torch.no_grad():
        teacher(torch.ones(2))
        torch._foreach_mul_(shards, 0.5)
        return teacher(torch.ones(2))  # type: ignore[no-any-return]


PATCH = Patch(
    name="fsdp_stale_weights",
    summary="FSDP2 keeps using gathered weights whose shards have changed",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/144289",
    edits=(
        Wrap(f"{_STATE}._root_pre_forward", _begin_forward),
        Wrap(f"{_GROUP}.unshard", _gather_again_if_written),
        Wrap(f"{_GROUP}._prefetch_unshard", _watch_prefetched, in_place=True),
        Wrap(f"{_GROUP}.post_forward", _watch_if_left_gathered),
        Wrap(f"{_STATE}._register_pre_backward_hook", _mark_outputs),
        # In place, which puts the wrapper beneath the decorator that keeps Dynamo out.
        Wrap(f"{_STATE}._pre_backward", _begin_backward, in_place=True),
        Wrap(f"{_GROUP}.wait_for_unshard", _restore_for_backward),
        Wrap(f"{_GROUP}.reshard", _drop_writes_if_asked),
        Wrap("torch.distributed.distributed_c10d:destroy_process_group", _leave_meetings, in_place=True),
        Wrap(f"{_GROUP}._to_sharded", _stop_watching),
        Wrap("torch.optim.optimizer:Optimizer.add_param_group", _guard_optimizer, same_parameters=True),
    ),
    on_revert=_stop,
    probe=Probe(_probe, [1.0, 1.0], ranks=1),
)
