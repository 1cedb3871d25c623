"""With `static_graph=True`, a first backward under `no_sync` raises "expect_autograd_hooks_ INTERNAL ASSERT".

DDP learns the graph in the first backward and all-reduces at its end in any case, but under `no_sync` its
reducer has not been told to expect that. We tell it. The first microbatch is then averaged early, which
leaves the mean over all microbatches as it is.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_SINK = "torch.nn.parallel.distributed:_DDPSink"
# One forward outside `no_sync` before the first backward is enough for stock torch.
_told_by_torch: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _expect_first_backward(original: Callable[..., Any], ctx: Any, ddp_weakref: Any, *inputs: Any) -> Any:
    ddp = ddp_weakref()
    if ddp.static_graph and not ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
    elif ddp.static_graph and ddp.require_forward_param_sync:  # set when torch has prepared the reducer
        _told_by_torch.add(ddp)
    return original(ctx, ddp_weakref, *inputs)


def _report(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    ddp = ctx.ddp_weakref()
    if ddp.static_graph and ddp not in _told_by_torch:
        mattered("ddp_static_no_sync", "DDP would have raised in a first backward under no_sync")
    return original(ctx, *gradients)


def _probe() -> float:
    layer: Any = torch.nn.Linear(1, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(layer, static_graph=True)
    x = torch.tensor([1.0 + 2 * torch.distributed.get_rank()])
    with model.no_sync():
        model(x).sum().backward()
    model(x).sum().backward()
    return float(layer.weight.grad)


PATCH = Patch(
    name="ddp_static_no_sync",
    summary="With static_graph, DDP raises an internal assert if the first backward is under no_sync",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/187732",
    edits=(Wrap(f"{_SINK}.forward", _expect_first_backward), Wrap(f"{_SINK}.backward", _report)),
    probe=Probe(_probe, 4.0, ranks=2),
)
