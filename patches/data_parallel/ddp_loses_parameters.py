"""DDP stops averaging a parameter that is unfrozen, moved, replaced or added after the wrap, so ranks drift.

Its reducer hooks the trainable parameters once, in the constructor. We compare them with the module's after
each forward. The reducer is built anew if one of its own was moved or replaced. Any other trainable parameter
is averaged at the end of each backward that gives it a gradient, and until then nothing happens. Parameters
on DDP's ignore list are left alone, and so is a job with `optimize_ddp="python_reducer"`. If the module no
longer has one of the reducer's names, as after `weight_norm`, DDP's own error about unused parameters stays.

It raises where the ranks did not all make the same change, where they run different numbers of backwards for
one forward, where a new parameter starts with other values on each rank, or where a communication hook of the
job's own decides what averaging means. For an unfrozen or added parameter it first warns, and raises only in
the step of an optimizer that holds it.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"


def _note_reducer(
    original: Callable[..., None], self: Any, parameters: Any, *args: Any, **kwargs: Any
) -> None:
    from compat.patches.data_parallel._lost_parameters import watch

    original(self, parameters, *args, **kwargs)
    watch(self, parameters)


def _after_forward(original: Callable[..., bool], self: Any) -> bool:
    """DDP's forward makes this call only with its C++ reducer, so Dynamo never traces it."""
    if torch.is_grad_enabled():
        from compat.patches.data_parallel._lost_parameters import after_forward

        after_forward(self)
    return original(self)


def _forget() -> None:
    from compat.patches.data_parallel._lost_parameters import forget

    forget()


def _probe() -> list[float]:
    layer: Any = torch.nn.Linear(1, 1)
    layer.weight.requires_grad_(False)
    model, gradients = torch.nn.parallel.DistributedDataParallel(layer), []
    for change in (layer.requires_grad_, lambda: layer.double().float()):
        change()
        model.zero_grad()
        scale = 1.0 + 2 * torch.distributed.get_rank()
        (model(torch.ones(1)) * scale).backward()
        gradients += [float(layer.weight.grad), float(layer.bias.grad)]
    return gradients


PATCH = Patch(
    name="ddp_loses_parameters",
    summary="DDP stops averaging a parameter that is unfrozen, moved or replaced after the wrap",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/104336",
    edits=(
        Wrap(f"{_DDP}._ddp_init_helper", _note_reducer),
        Wrap(f"{_DDP}._check_sync_bufs_post_fwd", _after_forward),
    ),
    on_revert=_forget,
    probe=Probe(_probe, [2.0] * 4, ranks=2),
)
