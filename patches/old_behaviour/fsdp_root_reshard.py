"""`fully_shard(model, reshard_after_forward=True)` now frees the root's weights after each forward.

Up to 2.7 the root kept them for the backward, whatever it was told. Now only the default does that. So the
backward gathers them once more, and code that uses the head's weight after the forward finds a shard. A later
`set_reshard_after_forward` still holds.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap


def _leave_it_to_the_root(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self._auto_reshard_after_forward = True


def _probe() -> str:
    from compat.patches.data_parallel._fsdp_probe import ones_linear, shard

    model = shard(ones_linear(), reshard_after_forward=True)
    model(torch.ones(2))
    return type(model.weight).__name__


PATCH = Patch(
    name="fsdp_root_reshard",
    summary="FSDP2's root follows an explicit reshard_after_forward",
    range=">=2.8",
    upstream="https://github.com/pytorch/pytorch/pull/155319",
    change=Change("2.8", (Call(("torch.distributed.*.fully_shard",), only_with="reshard_after_forward"),)),
    edits=(Wrap("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState.init", _leave_it_to_the_root),),
    probe=Probe(_probe, "Parameter", ranks=1),
)
