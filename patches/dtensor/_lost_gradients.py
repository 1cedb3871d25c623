"""Raise when a collective with no backward has left an optimizer with nothing to do.

A job may use such a collective to stop a gradient on purpose, so the backward itself proves nothing.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from compat.patches._autograd_graph import ancestors


class _Watch:
    def __init__(self) -> None:
        # The leaves that the first such backward reached only through a collective.
        self.cut_off = WeakIdKeyDictionary()
        self.backward: int | None = None
        self.hook: Any = None

    def note(self, node: Any) -> None:
        """We look at one backward only, so that a job that means it does not pay in each step."""
        backward = torch._C._current_graph_task_id()
        if self.backward not in (None, backward):
            return
        self.backward = backward
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._mark(node))

    def _mark(self, node: Any) -> None:
        for each in ancestors(node):
            if type(each).__name__ == "AccumulateGrad" and each.variable.grad is None:
                self.cut_off[each.variable] = True
        if self.cut_off and self.hook is None:
            self.hook = register_optimizer_step_pre_hook(self._check)

    def _check(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self.cut_off:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        were_cut_off = [self.cut_off.pop(parameter, False) for parameter in parameters]
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if any(were_cut_off) and not has_closure and all(parameter.grad is None for parameter in parameters):
            raise RuntimeError(
                "no parameter of this optimizer has a gradient, because the backward ended at a functional "
                "collective, which has no backward before torch 2.11. Use torch.distributed.nn.functional or "
                "an _autograd variant"
            )


_watch = _Watch()


def note_lost_gradient(node: Any) -> None:
    """Call this from a hook on the collective's result, with the node at which its graph was cut."""
    if node is not None:
        _watch.note(node)


def forget() -> None:
    global _watch
    if _watch.hook is not None:
        _watch.hook.remove()
    _watch = _Watch()
