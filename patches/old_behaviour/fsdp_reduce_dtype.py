"""Without a `reduce_dtype`, FSDP2 now sums and reduces gradients in the shards' dtype, not in `param_dtype`.

For float32 shards with bfloat16 weights, that doubles the memory of accumulated gradients and the bytes that
each reduction sends, and changes the rounding. A parameter with a `grad_dtype` of its own keeps it.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap


def _reduce_as_computed(original: Callable[..., None], self: Any, mp_policy: Any) -> None:
    original(self, mp_policy)
    if self.reduce_dtype is None and not self._has_sharded_grad_dtype_override:
        self.reduce_dtype = self.param_dtype


def _probe() -> float | None:
    from torch.distributed.fsdp import MixedPrecisionPolicy

    from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

    model = shard(ones_linear(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for value in (256.0, 1.0):  # bfloat16 has no 257
        model.set_requires_gradient_sync(value == 1)
        model(torch.full((2,), value)).sum().backward()
    return first_gradient(model.weight)


PATCH = Patch(
    name="fsdp_reduce_dtype",
    summary="Without a reduce_dtype, FSDP2 reduces gradients in the shards' dtype instead of param_dtype",
    range=">=2.15",
    upstream="https://github.com/pytorch/pytorch/pull/194434",
    change=Change(
        "2.15", (Call(("torch.distributed.*.MixedPrecisionPolicy",), unless="reduce_dtype", position=1),)
    ),
    edits=(
        Wrap(
            "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.init_dtype_attrs", _reduce_as_computed
        ),
    ),
    probe=Probe(_probe, 256.0, ranks=1),
)
