"""Run other people's forward hooks once. A checkpoint's second run is given what they did in the first."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compat.huggingface import _foreign, _transformers
from compat.huggingface._snapshot import RandomState, Snapshot, assign, detached


class _Given:
    """Stands for a tensor that the hook was given, which the second run makes anew."""

    def __init__(self, place: int) -> None:
        self.place = place


class _Effect(NamedTuple):
    result: Any
    # The arguments afterwards, as a hook may write to a dict or a list among them.
    arguments: Any
    overwritten: dict[int, Tensor]
    module: Snapshot
    random_state: RandomState


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _record(hook: Callable[..., Any], module: nn.Module, given: Any, device: Tensor) -> tuple[Any, _Effect]:
    tensors = _tensors(given)
    versions, places = [each._version for each in tensors], {id(each): n for n, each in enumerate(tensors)}
    # What the hook saves stays out of the checkpoint, whose second run could not make it again.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each):
        result = hook(module, *given)
    overwritten = {n: each.detach().clone() for n, each in enumerate(tensors) if each._version != versions[n]}
    returned, arguments = tree_map_only(
        Tensor,
        lambda each: _Given(places[id(each)]) if id(each) in places else detached(each),
        (result, given),
    )
    state = Snapshot(module.modules())
    state.settle()
    return result, _Effect(returned, arguments, overwritten, state, RandomState(device))


def _replay(effect: _Effect, given: Any) -> Any:
    tensors = _tensors(given)
    for place, values in effect.overwritten.items():
        tensors[place].detach().copy_(values)
    result, arguments = tree_map_only(_Given, lambda each: tensors[each.place], effect[:2])
    for container, contents in zip(given, arguments, strict=True):
        if type(container) in (dict, list):
            assign(container, contents)
    effect.module.apply()
    effect.random_state.apply()
    return result


class HookRecord:
    """Of one call of a block."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._on_the_device = torch.empty(0, device=device)
        self._effects: list[_Effect] = []
        self._to_replay: Iterator[_Effect] | None = None
        # A hook that another thread reaches, or another hook does, runs as it is.
        self._thread: int | None = None
        self._hooks = [
            (table, key, hook)
            for module in block.modules()
            if module is not block
            for name in _foreign.FORWARD_HOOKS
            for table in [vars(module)[name]]
            for key, hook in table.items()
            if not _foreign.is_for_sharding(hook) and not _transformers.records_outputs(hook)
        ]

    def run(self, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        if (thread := self._thread) != threading.get_ident():
            return hook(module, *given)
        if self._to_replay is not None:
            return _replay(next(self._to_replay), given)
        self._thread = None
        try:
            result, effect = _record(hook, module, given, self._on_the_device)
        finally:
            self._thread = thread
        self._effects.append(effect)
        return result

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A snapshot that is taken inside has our stand-ins for the hooks."""
        stand_ins = [
            (table, key, _StandIn(_run, weakref.ref(self), hook)) for table, key, hook in self._hooks
        ]
        for table, key, stand_in in stand_ins:
            table[key] = stand_in
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = None
            for table, key, stand_in in stand_ins:
                stand_in.is_in_use = False
                while isinstance(found := table.get(key), _StandIn) and not found.is_in_use:
                    table[key] = found.args[1]

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        self._to_replay, self._thread = iter(self._effects), threading.get_ident()
        try:
            yield
        finally:
            self._thread = None


@torch.compiler.disable
def _run(record: "weakref.ref[HookRecord]", hook: Callable[..., Any], *args: Any) -> Any:
    """The record's snapshots hold the stand-ins, and a circle would keep activations past the backward."""
    return found.run(hook, *args) if (found := record()) is not None else hook(*args)


class _StandIn(functools.partial[Any]):
    is_in_use = True
