"""FSDP2 under compiled autograd does not train: the loss never moves, and the gradients are `None`.

FSDP2 finishes a backward in a callback that it queues on the autograd engine. From 2.12 Dynamo does not trace
FSDP2's hooks, so the callback goes to the eager engine, which a compiled backward never returns to. Earlier
releases raise unless the backward is compiled with `fullgraph=True`, so the patch is not selected there.

We run the callback when the compiled backward ends, and the gradients equal those of an eager backward.

- The hooks are graph breaks, so compile the backward without `fullgraph=True`.
- A compiled backward may reach a module's inputs while gradients of its parameters are still to come. So a
  module is reduced and resharded there only if each of its parameters has a new gradient. One with frozen or
  unused parameters, or with unsynced gradients from an earlier microbatch, may stay gathered until the
  backward ends. That takes more memory than eager.
- From 2.15, mixed precision can keep gradients in a wider dtype than their parameters, which compiled
  autograd cannot capture. That stays an error, and we add what to do: set `reduce_dtype` equal to
  `param_dtype`, or turn compiled autograd off.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.errors import CannotProbe
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_COMPILER = "torch._dynamo.compiled_autograd:AutogradCompilerInstance"
_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState"
_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"


@dataclass
class _CompiledBackward:
    # By shared context, the FSDP state that queued the final callback.
    finishers: dict[Any, Any] = field(default_factory=dict)
    # Groups that began with no gradient, so that any gradient they hold is this backward's.
    began_empty: set[Any] = field(default_factory=set)


# Like torch's own flags this is not per thread: compiled autograd runs one backward at a time.
_running: list[_CompiledBackward] = []


def _has_gradient(group: Any) -> list[bool]:
    gathered = [getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params]
    return [parameter is not None and parameter.grad is not None for parameter in gathered]


def _finish_fsdp_after_each_run(original: Callable[..., Any], self: Any, outputs: Any) -> Any:
    run, compiled = original(self, outputs)

    def run_and_finish(*args: Any) -> Any:
        _running.append(backward := _CompiledBackward())
        try:
            result = run(*args)
        finally:
            _running.pop()
        for context, state in backward.finishers.items():
            if context.post_backward_final_callback_queued:  # a nested eager backward may have run it
                state._root_post_backward_final_callback()
        return result

    return torch.compiler.disable(run_and_finish), compiled


def _note_final_callback(original: Callable[..., None], self: Any) -> None:
    from torch._dynamo import compiled_autograd

    if _running and self._state_ctx not in _running[-1].finishers:
        _running[-1].finishers[self._state_ctx] = self
        groups = [group for state in self._state_ctx.all_states for group in state._fsdp_param_groups]
        _running[-1].began_empty.update(group for group in groups if not any(_has_gradient(group)))
    elif not _running and compiled_autograd.in_compiled_autograd_region:
        raise RuntimeError(
            "This backward was compiled before compat's fsdp_compiled_autograd patch was applied, and would "
            "leave FSDP2 without gradients. Apply patches before the first backward, or call "
            "torch.compiler.reset() after them"
        )
    original(self)


def _reduce_only_when_complete(original: Callable[..., None], self: Any, *args: Any) -> None:
    if not _running or (self in _running[-1].began_empty and all(_has_gradient(self))):
        original(self, *args)


def _explain_gradient_dtype(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(self, *args, **kwargs)
    except RuntimeError as error:
        if "grad_dtype" not in str(error):
            raise
        raise RuntimeError(
            "Compiled autograd cannot capture a parameter whose grad_dtype is not its dtype. Under FSDP2 "
            "mixed precision, set reduce_dtype equal to param_dtype, or turn compiled autograd off"
        ) from error


def _probe() -> list[float | None]:
    from torch._dynamo import compiled_autograd

    model = torch.nn.Sequential(ones_linear(), ones_linear())
    shard(model[0])
    parameters = list(shard(model).parameters())
    loss = model(torch.ones(1, 2)).sum()
    try:
        with compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    except Exception as error:
        if "fullgraph=True" in str(error):
            raise CannotProbe("this torch traces FSDP2's hooks, and raises unless fullgraph=True") from None
        raise
    return [first_gradient(parameter) for parameter in parameters]


PATCH = Patch(
    name="fsdp_compiled_autograd",
    summary="FSDP2 under compiled autograd leaves the optimizer without gradients",
    range=">=2.12",
    upstream="https://github.com/pytorch/pytorch/pull/174906",
    edits=(
        Wrap(f"{_COMPILER}.end_capture", _finish_fsdp_after_each_run),
        Wrap(f"{_COMPILER}.accumulate_grad", _explain_gradient_dtype, range=">=2.15"),
        Wrap(f"{_STATE}._register_root_post_backward_final_callback", _note_final_callback),
        # In place, which puts the wrapper beneath the decorator that keeps Dynamo out.
        Wrap(f"{_GROUP}.post_backward", _reduce_only_when_complete, in_place=True),
    ),
    probe=Probe(_probe, [2.0, 2.0], ranks=1),
)
