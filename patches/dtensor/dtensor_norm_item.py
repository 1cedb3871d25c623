"""`clip_grad_norm_(...).item()` on sharded gradients gives this rank's norm, so logged norms are too small.

The total norm comes back as a DTensor that is still to be reduced, and `item()` reads the local part. We
reduce it before it is returned, as torch does from 2.10. `item()` itself stays local: as a collective it
would hang code that calls it on one rank only.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _reduce_total(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    total = original(*args, **kwargs)
    if not hasattr(total, "placements"):
        return total
    from torch.distributed.tensor import Replicate

    return total.redistribute(placements=[Replicate()] * total.device_mesh.ndim)


def _probe() -> float:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    local = torch.tensor([3.0 + torch.distributed.get_rank()])
    gradient = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])
    parameter = torch.nn.Parameter(gradient.clone())
    parameter.grad = gradient
    return torch.nn.utils.clip_grad_norm_([parameter], 100.0).item()


PATCH = Patch(
    name="dtensor_norm_item",
    summary="clip_grad_norm_(...).item() on sharded gradients gives one rank's norm",
    range=">=2.6,<2.10",
    upstream="https://github.com/radixark/miles_diffusion/pull/35",
    # In place, since `torch.nn.utils.get_total_norm` is another name for it.
    edits=(Wrap("torch.nn.utils.clip_grad:_get_total_norm", _reduce_total, in_place=True),),
    probe=Probe(_probe, 5.0, ranks=2),
)
