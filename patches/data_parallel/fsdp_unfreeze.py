"""Unfreezing an FSDP2 module after its first forward raises "attempting to assign a gradient with dtype".

FSDP2 takes a group's gradient dtypes from its trainable parameters, once, at the first forward. A group that
was frozen then has none: it later ignores `reduce_dtype`, and does not cast gradients back to the parameters'
dtype. We have FSDP2 work them out again at the first forward that finds a trainable parameter.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard


def _set_dtypes_once_trainable(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self._orig_dtype is None and any(p.sharded_param.requires_grad for p in self.fsdp_params):
        self._init_mp_dtypes()
        if self._reduce_dtype or any(p.param_dtype for p in self.fsdp_params):
            mattered(
                "fsdp_unfreeze", "FSDP2 would have used the wrong gradient dtypes for an unfrozen module"
            )
    return original(self, *args, **kwargs)


def _probe() -> float | None:
    model = shard(ones_linear().requires_grad_(False), mixed_precision=True)
    model(torch.ones(1, 2))
    model.reshard()
    model.requires_grad_(True)
    model(torch.ones(1, 2)).sum().backward()
    return first_gradient(model.weight)


PATCH = Patch(
    name="fsdp_unfreeze",
    summary="Unfreezing an FSDP2 module after a frozen first forward raises a gradient dtype error",
    range=">=2.8,<2.14",
    upstream="https://github.com/pytorch/pytorch/issues/186998",
    edits=(
        Wrap(
            "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.pre_forward",
            _set_dtypes_once_trainable,
        ),
    ),
    probe=Probe(_probe, 1.0, ranks=1),
)
