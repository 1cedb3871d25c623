"""Run a block, or a norm, as a graph that it shares with its equals."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.utils.output_capturing import _active_collector

from compat.huggingface._attention.interfaces import Mask, accepting_layouts
from compat.huggingface._budget import Need, Way, scaled
from compat.huggingface._compiled import UNPLANNED, Compiled, CompileError, Cost, cause_of, unbound
from compat.huggingface._deferred import made_real, replaced
from compat.huggingface._notes import Notes
from compat.huggingface._settings import Settings

# The others, such as FlashAttention, look at the data in Python.
_TRACEABLE_ATTENTION = ("sdpa", "eager", "flex_attention")


def _call(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], wanted: tuple[str, ...]
) -> tuple[Any, dict[str, list[Tensor]]]:
    """Hooks record outputs, such as a router's logits, in lists. A graph must have lists of its own."""
    recorded: dict[str, list[Tensor]] = {name: [] for name in wanted}
    token = _active_collector.set(recorded)
    result = forward(*args, **kwargs)
    _active_collector.reset(token)
    return result, recorded


class Kind:
    """Modules of one class and size."""

    def __init__(self, name: str, settings: Settings, notes: Notes, attention: str) -> None:
        self.name, self._notes = name, notes
        self.is_left_alone = self._needs_dense_mask = False
        arguments = {"fullgraph": attention in _TRACEABLE_ATTENTION, **settings.for_torch}
        self.compiled = {
            way: Compiled(_call, f"{name}_{way.name}", settings.for_a_graph(way is Way.RECOMPUTE), arguments)
            for way in (Way.SAVE, Way.RECOMPUTE)
        }

    def leave_alone(self, reason: str) -> None:
        self.is_left_alone = True
        self._notes.warn(self.name, f"runs as before: {reason}")

    @property
    def graphs(self) -> int:
        return sum(each.graphs for each in self.compiled.values())

    @property
    def costs(self) -> dict[Way, Cost]:
        return {way: each.cost for way, each in self.compiled.items() if each.cost}

    def needs(self, tokens: int, gradients: int, is_checkpointed: bool) -> dict[Way, Need]:
        """A way that has not run yet is judged by the other. All are zero if neither has."""
        if not self.costs:
            return dict.fromkeys(Way, Need())
        needs = {way: scaled(cost, tokens, gradients) for way, cost in self.costs.items()}
        way, cost = next(iter(self.costs.items()))
        attention, stock = (each * tokens // cost.tokens for each in (cost.attention, cost.stock_peak))
        held, peak = needs[way]
        return {
            Way.SAVE: Need(held + attention, peak + attention),
            Way.RECOMPUTE: Need(max(held - attention, 0), peak + attention),
            Way.AS_BEFORE: Need(0 if is_checkpointed else stock, stock),
        } | needs

    def _run(self, way: Way, tokens: int, forward: Callable[..., Any], inputs: Any) -> Any:
        collected = _active_collector.get()
        # The blocks' own results are recorded by hooks outside the graph.
        wanted = tuple(name for name in collected or () if "hidden_states" not in name)
        (function, module), (args, kwargs) = unbound(forward), inputs
        try:
            with accepting_layouts():
                result, recorded = self.compiled[way](tokens, function, (*module, *args), kwargs, wanted)
        finally:
            _active_collector.reset(None)  # an error after a graph break would leave the graph's lists there
        for name, values in recorded.items():
            collected[name] += values
        if not self.costs and any(getattr(each, "requires_grad", False) for each in tree_leaves(result)):
            self.leave_alone(UNPLANNED)
        return result

    def run(
        self, way: Way, tokens: int, forward: Callable[..., Any], inputs: Any, as_before: Callable[[], Any]
    ) -> Any:
        """`inputs` are the args and the kwargs. A failure counts only if the next attempt succeeds."""
        attempt = functools.partial(self._run, way, tokens, forward)
        has_mask = any(isinstance(each, Mask) for each in tree_leaves(inputs))
        tries_layout = has_mask and not self._needs_dense_mask
        if tries_layout:
            try:
                return attempt(replaced(Mask, lambda mask: mask.in_pieces, inputs))
            except (*CompileError, NotImplementedError):
                pass
        try:
            result = attempt(made_real(inputs))
        except CompileError as error:
            cause = cause_of(error)
        else:
            if tries_layout:
                self._needs_dense_mask = True
                self._notes.add(
                    self.name, "a dense mask, as its attention has dropout or does more with the mask"
                )
            return result
        result = as_before()
        self.leave_alone(f"it cannot be compiled ({cause})")
        return result


def size_key(module: torch.nn.Module) -> tuple[Any, ...]:
    return type(module), *((name, each.shape) for name, each in module.named_parameters())
