"""With `static_graph=True`, ranks drift apart under DDP if the module returns a dataclass or another object.

DDP learns the graph, and starts averaging, when a backward first passes through the module's outputs. It
looks for them only in containers that pytree knows, such as a plain tuple, list or dict. It also takes
`autograd.grad` for that backward, as in a gradient penalty, and then learns a graph without parameters.

We end DDP's first iteration once the parameters have their gradients, and leave the output as it is. The
patch acts only in the first step:

- A backward through an output that DDP knows is averaged by DDP, as without the patch.
- One that starts in any other object, and frees the graph, is averaged when it ends.
- One that keeps the graph, or starts from a loss that the forward did not return, is averaged at
  `optimizer.step()`. Another backward may follow it, or it may be one rank's alone.

In the last case the job gets an error if it clips or unscales the gradients before that step. If it updates
the weights by hand or in a closure, it gets the error at the next backward, or hangs there if its ranks also
ran different numbers of microbatches. To avoid all this, return the loss in a tuple or dict.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.data_parallel._ddp import SINK, first_iteration, is_learning, stop_watching


def _after_forward(original: Callable[..., Any], ctx: Any, ddp_weakref: Any, *inputs: Any) -> Any:
    if is_learning(ddp := ddp_weakref()):
        first_iteration().after_forward(ddp, inputs)
    return original(ctx, ddp_weakref, *inputs)


def _at_visible_output(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    ddp = ctx.ddp_weakref()
    if torch.compiler.is_dynamo_compiling() or not is_learning(ddp):
        return original(ctx, *gradients)
    if iteration := first_iteration().current(ddp):
        if iteration.is_muted and iteration.syncs:
            return (None, *gradients)
        if iteration.syncs and not torch.autograd._is_checkpoint_valid():
            iteration.at_partial_backward()
            return (None, *gradients)
    result = original(ctx, *gradients)
    if iteration and not is_learning(ddp):
        iteration.stop()
    return result


def _probe() -> float:
    @dataclasses.dataclass
    class Output:
        loss: torch.Tensor

    layer: Any = torch.nn.Linear(1, 1, bias=False)
    layer.register_forward_hook(lambda module, inputs, output: Output(output.sum()))
    model = torch.nn.parallel.DistributedDataParallel(layer, static_graph=True)
    model(torch.tensor([1.0 + 2 * torch.distributed.get_rank()])).loss.backward()
    return float(layer.weight.grad)


PATCH = Patch(
    name="ddp_dataclass_output",
    summary="With static_graph, DDP does not average gradients if the module returns a dataclass",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/93125",
    edits=(
        Wrap(f"{SINK}.forward", _after_forward),
        Wrap(f"{SINK}.backward", _at_visible_output),
    ),
    on_revert=stop_watching,
    probe=Probe(_probe, 2.0, ranks=2),
)
