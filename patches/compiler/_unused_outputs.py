"""Warn if a compiled graph's first backward gets no gradient for an output for which zeros do harm."""

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import innermost_fn

from compat.patches.compiler._output_reach import Reach, only_from

log = logging.getLogger("compat")

# By autograd node, the hooks that have not run yet.
_hooks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _warn(reach: Reach, function: str, places: dict[int, int], gradients: Sequence[Any]) -> None:
    """`places` has each output's place among the gradients."""
    if any(gradient is not None for place, gradient in enumerate(gradients) if place not in places.values()):
        return  # a view's base or an updated input, whose reach we do not know
    unused = [output for output, place in places.items() if gradients[place] is None]
    harms = []
    if names := only_from(reach.steep_ops, unused):
        harms.append(
            f"Where the derivative of its {' or '.join(names)} is infinite, the gradients become NaN."
        )
    if names := only_from(reach.parameters, unused):
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        harms.append(f"Weight decay and momentum move {listed}, which get zeros instead of None.")
    if harms:
        log.warning(
            "compat: the loss does not use a result of the compiled %s, and torch runs its backward on "
            "zeros. %s Detach that result inside the compiled code",
            *(function, " ".join(harms)),
        )


def _watch(reach: Reach, function: str, results: Sequence[Any]) -> None:
    makers = {output: results[output].grad_fn for output in reach.outputs}
    # Without AOTAutograd each output has a history of its own, and there is no fault.
    node = next((each for each in makers.values() if type(each).__name__ == "CompiledFunctionBackward"), None)
    if node is not None:
        places = {output: results[output].output_nr for output, maker in makers.items() if maker is node}
        _hooks[node] = node.register_prehook(functools.partial(_warn, reach, function, places))


def watched(compiled: Callable[..., Any], reach: Reach, function: str) -> Callable[..., Any]:
    compiled = innermost_fn(compiled)  # or Dynamo would unwrap it, and us with it
    is_first = True

    @functools.wraps(compiled)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        results = compiled(*args, **kwargs)
        if is_first:
            is_first = False
            if not (compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd):
                with contextlib.suppress(RuntimeError):  # some updated views refuse to show their history
                    _watch(reach, function, results)
        return results

    return run


def stop_watching() -> None:
    while _hooks:
        _hooks.popitem()[1].remove()
