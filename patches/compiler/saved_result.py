"""Updating a compiled result in place before the backward silently changes the gradients.

The result may be a view of a value that the graph saved, as logits are of the input of their loss. Autograd
does not know the views that compiled code makes, so the two have separate version counters.

We watch the result's counter, and a backward that reads what was overwritten raises
"modified by an inplace operation". That costs no memory, where a copy would double the logits of a language
model. If you get the error, update the result out of place, or `clone()` it.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _post_compile(
    original: Callable[..., Any], self: Any, compiled_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.trace_joint:
        from compat.patches.compiler._watched_results import WatchedResults

        WatchedResults(compiled_fn.__self__)
    return original(self, compiled_fn, *args, **kwargs)


def _flat_exponentials(x: torch.Tensor) -> torch.Tensor:
    return x.exp().view(-1)


def _probe() -> bool:
    x = torch.zeros(2, 2, requires_grad=True)
    try:
        torch.compile(_flat_exponentials, backend="aot_eager")(x).mul_(3).sum().backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


PATCH = Patch(
    name="saved_result",
    summary="Updating a compiled result in place silently changes a value that the backward needs",
    range=">=2.6",
    edits=(
        Wrap("torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile", _post_compile),
    ),
    probe=Probe(_probe, True),
)
