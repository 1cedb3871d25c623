"""An output of compiled code that the loss does not use still takes part in the backward, with zeros.

A logged `sqrt` at zero then makes the gradients NaN, and an unused head gets zeros instead of `None`, so that
weight decay shrinks it. A mend would need another backward graph for each set of used outputs. That would
recompile healthy jobs, and take from DDP and FSDP the gradients that they have come to expect.

So we change no result. If an output could do such harm, we look at its graph's first backward, and warn.
"""

import contextlib
import logging
import sys
from collections.abc import Callable
from logging.handlers import BufferingHandler
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _watch_first_backward(original: Callable[..., Any], self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    from compat.patches.compiler._output_reach import reach_of
    from compat.patches.compiler._unused_outputs import watched

    reach = None
    if not self.export and getattr(self, "package", None) is None:  # those store what the backend returns
        with contextlib.suppress(RuntimeError):  # some updated views refuse to show their history
            reach = reach_of(gm.graph)
    compiled = original(self, gm, *args, **kwargs)
    if reach is None or isinstance(getattr(compiled, "__self__", compiled), torch.nn.Module):
        return compiled
    return watched(compiled, reach, self.root_tx.f_code.co_name)


def _stop_watching() -> None:
    if unused_outputs := sys.modules.get("compat.patches.compiler._unused_outputs"):
        unused_outputs.stop_watching()


def _not_under_compiled_autograd(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It would compile the backward once with our hook, and again without."""
    _stop_watching()
    return original(*args, **kwargs)


def _loss_and_size(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (weight - 1).square().sum(), weight.square().mean().sqrt()


def _probe() -> str:
    log, warnings = logging.getLogger("compat"), BufferingHandler(capacity=100)
    log.setLevel(logging.WARNING)
    log.addHandler(warnings)
    weight = torch.zeros(2, requires_grad=True)
    loss, _ = torch.compile(_loss_and_size, backend="aot_eager")(weight)
    is_right = torch.autograd.grad(loss, weight)[0].isfinite().all()
    has_warned = any("NaN" in record.getMessage() for record in warnings.buffer)
    return "no silent NaN" if is_right or has_warned else "silent NaN"


PATCH = Patch(
    name="unused_output",
    summary="An unused output of compiled code silently gives NaN or zero gradients (the patch only warns)",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/186355",
    edits=(
        Wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _watch_first_backward),
        Wrap("torch._dynamo.compiled_autograd:_enable", _not_under_compiled_autograd),
    ),
    on_revert=_stop_watching,
    probe=Probe(_probe, "no silent NaN"),
)
