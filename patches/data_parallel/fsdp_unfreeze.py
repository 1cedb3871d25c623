"""Freezing or unfreezing an FSDP2 module after its first forward has no effect, or raises a dtype error.

FSDP2 keeps a shard and a gathered copy of each parameter, and the module shows whichever is in use. It copies
`requires_grad` from the shard at each gather. So a change made while the module is gathered, as the root is
after an evaluation, is undone by the next gather, or misses the next forward.

From 2.8 to 2.13 it also takes a group's gradient dtypes from its trainable parameters, once, at the first
forward. A group that was frozen then has none. Once unfrozen, it silently ignores `reduce_dtype`, or raises
"attempting to assign a gradient with dtype".

We pass each change on between the shard and the copy, and have FSDP2 work out the dtypes again when a forward
finds a trainable parameter. A module can then be frozen and unfrozen between any two passes.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_FSDP = "torch.distributed.fsdp._fully_shard"
_FIXES_DTYPES_ONCE = torch_matches(">=2.8,<2.14")
_LOST = "FSDP2 would have lost a change of requires_grad made while a module was gathered"


def _follow_gathered_copy(parameter: Any) -> None:
    agreed = getattr(parameter, "_compat_requires_grad", None)
    if agreed is not None and (wanted := parameter._unsharded_param.requires_grad) != agreed:
        parameter._compat_requires_grad = wanted
        if parameter.sharded_param.requires_grad != wanted:
            parameter.sharded_param.requires_grad_(wanted)
            mattered("fsdp_unfreeze", _LOST)


def _to_sharded(original: Callable[..., None], self: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _follow_gathered_copy(self)
    original(self)


def _to_unsharded(original: Callable[..., None], self: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        vars(self).pop("_compat_requires_grad", None)
        return original(self)
    _follow_gathered_copy(self)  # the job may have kept it from an earlier `parameters()`
    original(self)
    self._compat_requires_grad = self._unsharded_param.requires_grad


def _reconcile(parameter: Any) -> None:
    _follow_gathered_copy(parameter)
    if (wanted := parameter.sharded_param.requires_grad) != getattr(
        parameter, "_compat_requires_grad", wanted
    ):
        parameter._unsharded_param.requires_grad_(wanted)
        parameter._compat_requires_grad = wanted
        mattered("fsdp_unfreeze", _LOST)


def _pre_forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.is_unsharded and not torch.compiler.is_dynamo_compiling():
        for parameter in self.fsdp_params:
            _reconcile(parameter)
    result = original(self, *args, **kwargs)
    lacks_dtypes = _FIXES_DTYPES_ONCE and self._orig_dtype is None
    if lacks_dtypes and any(p.sharded_param.requires_grad for p in self.fsdp_params):
        self._init_mp_dtypes()
        if self._reduce_dtype or any(p.param_dtype for p in self.fsdp_params):
            mattered(
                "fsdp_unfreeze", "FSDP2 would have used the wrong gradient dtypes for an unfrozen module"
            )
    return result


def _probe() -> list[float | None]:
    model = shard(ones_linear().requires_grad_(False), mixed_precision=True)
    model(torch.ones(1, 2))
    model.requires_grad_(True)
    gradients = []
    for _ in range(2):
        model(torch.ones(1, 2, requires_grad=True)).sum().backward()
        gradients.append(first_gradient(model.weight))
    return gradients


PATCH = Patch(
    name="fsdp_unfreeze",
    summary="Unfreezing an FSDP2 module after its first forward is lost, or raises a gradient dtype error",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/186998",
    edits=(
        Wrap(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.pre_forward", _pre_forward),
        Wrap(f"{_FSDP}._fsdp_param:FSDPParam.to_sharded", _to_sharded),
        Wrap(f"{_FSDP}._fsdp_param:FSDPParam.to_unsharded", _to_unsharded),
    ),
    probe=Probe(_probe, [1.0, 2.0], ranks=1),
)
