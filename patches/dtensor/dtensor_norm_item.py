"""With sharded gradients, the logged `clip_grad_norm_(...).item()` is too small, or differs between ranks.

The total norm comes back as a DTensor that is still to be reduced, and `.item()` reads this rank's part.

Clipping reduces a copy of the norm, so every rank is there. We reduce the norm itself instead. A norm from
`get_total_norm` becomes whole once you have passed it to `clip_grads_with_norm_`.

- Until then, and for any `Partial` sum on any release, `.item()` reads one rank's part: call `.full_tensor()`
  first. Jobs log that part on purpose, often on one rank, where a collective would hang. Once it is a Python
  number, nothing shows which was meant.
- Stock torch adds the 1e-6 of clipping to each rank's norm, so a patched job that clips can differ from it in
  its last digits.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _whole(norm: Any) -> Any:
    if not hasattr(norm, "placements"):
        return norm
    from torch.distributed.tensor import Replicate

    return norm.redistribute(placements=[Replicate()] * norm.device_mesh.ndim)


def _clip_by_whole_norm(
    original: Callable[..., None],
    parameters: Any,
    max_norm: float,
    total_norm: Any,
    foreach: bool | None = None,
) -> None:
    if not hasattr(total_norm, "placements") or total_norm.requires_grad:
        return original(parameters, max_norm, total_norm, foreach)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if all(parameter.grad is None for parameter in parameters):  # torch then reduces nothing
        return original(parameters, max_norm, total_norm, foreach)
    whole = _whole(total_norm)
    original(parameters, max_norm, whole, foreach)
    if not torch.compiler.is_compiling():
        # The caller holds this tensor, and will log it.
        total_norm._local_tensor, total_norm._spec = whole._local_tensor, whole._spec


def _return_whole_norm(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A trace cannot change the norm in place."""
    norm = original(*args, **kwargs)
    return _whole(norm) if torch.compiler.is_compiling() else norm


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
    # In place, since `torch.nn.utils` has its own names for them.
    edits=(
        Wrap("torch.nn.utils.clip_grad:_clip_grads_with_norm_", _clip_by_whole_norm, in_place=True),
        Wrap("torch.nn.utils.clip_grad:clip_grad_norm_", _return_whole_norm, in_place=True),
    ),
    probe=Probe(_probe, 5.0, ranks=2),
)
