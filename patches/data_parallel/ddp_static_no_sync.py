"""With `static_graph=True`, a first backward under `no_sync` raises an internal assert in DDP.

The message is "expect_autograd_hooks_ INTERNAL ASSERT FAILED". DDP learns the graph in the first backward and
all-reduces at its end in any case, but under `no_sync` its reducer has not been told to expect that.

We let it learn the graph there without communication, and put off the all-reduce to the first backward that
syncs.

With `find_unused_parameters=True` as well, DDP cannot wait without forgetting which parameters were used, so
the job's very first microbatch is averaged by itself. The same goes for a forward under `no_sync` whose
backward is outside it. Either all ranks or none must then start under `no_sync`.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._ddp import SINK, first_iteration, is_learning, stop_watching


def _after_forward(original: Callable[..., Any], ctx: Any, ddp_weakref: Any, *inputs: Any) -> Any:
    if is_learning(ddp := ddp_weakref()):
        first_iteration().after_forward(ddp)
    return original(ctx, ddp_weakref, *inputs)


def _put_off_averaging(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    ddp = ctx.ddp_weakref()
    if torch.compiler.is_dynamo_compiling() or not is_learning(ddp):
        return original(ctx, *gradients)
    iteration = first_iteration().current(ddp)
    if iteration and (iteration.is_muted or not iteration.syncs):
        if not ddp.require_backward_grad_sync:
            mattered("ddp_static_no_sync", "DDP would have raised in a first backward under no_sync")
        iteration.at_unprepared_backward()
        return (None, *gradients)
    result = original(ctx, *gradients)
    if iteration and not is_learning(ddp):
        iteration.stop()
    return result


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
    edits=(Wrap(f"{SINK}.forward", _after_forward), Wrap(f"{SINK}.backward", _put_off_averaging)),
    on_revert=stop_watching,
    probe=Probe(_probe, 4.0, ranks=2),
)
