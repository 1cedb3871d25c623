"""Checkpointing an FSDP2 module with a `MixedPrecisionPolicy` raises a `CheckpointError` or a dtype mismatch.

The first reads "Recomputed values ... have different metadata". FSDP2's forward hooks return early when
activation checkpointing reruns a module, before they cast its inputs to `param_dtype` and its outputs to
`output_dtype`.

We make both casts, so that the rerun equals the forward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.versions import torch_matches
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
# The forward's own walk, so that the same tensors are cast. It enters dataclasses from 2.8.
_WALK = "_apply_to_tensors" if torch_matches(">=2.8") else "tree_map"


def _is_rerun(state: Any) -> bool:
    return state._training_state.name == "PRE_BACKWARD"


def _cast(dtype: torch.dtype, values: Any) -> Any:
    from torch.distributed.fsdp._fully_shard import _fsdp_state

    walk = getattr(_fsdp_state, _WALK)
    return walk(functools.partial(_fsdp_state._cast_fp_tensor, dtype), values)


def _cast_inputs(original: Callable[..., Any], self: Any, module: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = original(self, module, args, kwargs)
    policy = self._mp_policy
    if _is_rerun(self) and policy.cast_forward_inputs and policy.param_dtype:
        return _cast(policy.param_dtype, (args, kwargs))
    return args, kwargs


def _cast_outputs(original: Callable[..., Any], self: Any, module: Any, input: Any, output: Any) -> Any:
    output = original(self, module, input, output)
    if _is_rerun(self) and self._mp_policy.output_dtype:
        return _cast(self._mp_policy.output_dtype, output)
    return output


class _CheckpointsItsChild(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = ones_linear()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        from torch.utils.checkpoint import checkpoint

        return checkpoint(self.layer, x, use_reentrant=False).float()


def _probe() -> float | None:
    model = _CheckpointsItsChild()
    shard(model.layer, mixed_precision=True)
    shard(model)(torch.ones(1, 2, requires_grad=True)).sum().backward()
    return first_gradient(model.layer.weight)


PATCH = Patch(
    name="fsdp_checkpoint_cast",
    summary="Activation checkpointing reruns an FSDP2 module without its mixed-precision casts",
    range=">=2.6,<2.13",
    upstream="https://github.com/pytorch/pytorch/issues/159359",
    # In place, since a module that is already sharded holds these methods as its hooks.
    edits=(
        Wrap(f"{_STATE}:FSDPState._pre_forward", _cast_inputs, in_place=True),
        Wrap(f"{_STATE}:FSDPState._post_forward", _cast_outputs, in_place=True),
    ),
    probe=Probe(_probe, 1.0, ranks=1),
)
