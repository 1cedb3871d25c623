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
from compat.huggingface._blocks.writes import Contents, Writes, copy_of
from compat.huggingface._deferred import Deferred
from compat.huggingface._snapshot import RandomState, Snapshot, assign, watching


class _Given:
    """Stands for a tensor that the hook was given, which the second run makes anew."""

    def __init__(self, place: int) -> None:
        self.place = place


class _Effect(NamedTuple):
    result: Any
    # The arguments afterwards, as a hook may write to a dict or a list among them.
    arguments: Any
    # By their place among the block's weights and then the hook's tensors: before the hook, and after.
    changes: dict[int, tuple[Contents, Contents]]
    # For each of the hook's tensors afterwards: whether it needs a gradient, and whether it is a leaf.
    histories: list[tuple[bool, bool]]
    # None if the hook left the block alone.
    block: Snapshot | None
    random_state: RandomState


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _with_values(tensors: list[Tensor]) -> list[Tensor]:
    """To look at a deferred one would compute it."""
    return [each for each in tensors if not isinstance(each, Deferred)]


def _kept(tensor: Tensor) -> Tensor:
    """A copy, as the model may go on to write to what a hook gave it."""
    if isinstance(tensor, nn.Parameter | Deferred):
        return tensor
    return copy_of(tensor.detach()).requires_grad_(tensor.requires_grad)


def _given_again(kept: Tensor) -> Tensor:
    return kept if isinstance(kept, nn.Parameter | Deferred) else copy_of(kept)


def _set_history(tensor: Tensor, requires_grad: bool, is_leaf: bool) -> None:
    """The later ops save tensors by it."""
    if tensor.requires_grad == requires_grad:
        return
    if not requires_grad:
        tensor.detach_()
    elif is_leaf:
        tensor.requires_grad_()
    else:
        tensor.add_(tensor.new_zeros((), requires_grad=True))


class HookRecord:
    """Of one call of a block."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._block, self._weights = block, list[Tensor](block.parameters())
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

    @property
    def kept_bytes(self) -> int:
        """Of what the hooks returned or wrote."""
        kept = _with_values(_tensors([effect[:3] for effect in self._effects]))
        return sum({id(each): each.nbytes for each in kept if not isinstance(each, nn.Parameter)}.values())

    def _record(self, hook: Callable[..., Any], module: nn.Module, given: Any) -> Any:
        tensors, has_changed = _tensors(given), watching(self._block.modules())
        places, watched = {id(each): n for n, each in enumerate(tensors)}, _with_values(tensors)
        # What the hook saves stays out of the checkpoint, whose second run could not make it again.
        outside = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each)
        with outside, Writes([*self._weights, *watched]) as writes:
            result = hook(module, *given)
        returned, arguments = tree_map_only(
            Tensor,
            lambda each: _Given(places[id(each)]) if id(each) in places else _kept(each),
            (result, given),
        )
        if state := Snapshot(self._block.modules()) if writes.has_written or has_changed() else None:
            state.settle()
        histories = [(each.requires_grad, each.is_leaf) for each in watched]
        self._effects.append(
            _Effect(returned, arguments, writes.changes(), histories, state, RandomState(self._on_the_device))
        )
        return result

    def _replay(self, effect: _Effect, given: Any) -> Any:
        tensors = _tensors(given)
        watched = _with_values(tensors)
        for place, (_, after) in effect.changes.items():
            after.apply([*self._weights, *watched][place])
        for tensor, history in zip(watched, effect.histories, strict=True):
            _set_history(tensor, *history)
        result, arguments = tree_map_only(
            (_Given, Tensor),
            lambda each: tensors[each.place] if isinstance(each, _Given) else _given_again(each),
            effect[:2],
        )
        for container, contents in zip(given, arguments, strict=True):
            if type(container) in (dict, list):
                assign(container, contents)
        if effect.block:
            effect.block.apply()
        effect.random_state.apply()
        return result

    def run(self, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        if (thread := self._thread) != threading.get_ident():
            return hook(module, *given)
        if self._to_replay is not None:
            return self._replay(next(self._to_replay), given)
        self._thread = None
        try:
            return self._record(hook, module, given)
        finally:
            self._thread = thread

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
        """Weights that the hooks changed are first as they were then, and at last as they are now."""
        changes = [
            (self._weights[place], before)
            for effect in reversed(self._effects)
            for place, (before, _) in effect.changes.items()
            if place < len(self._weights)
        ]
        now = [
            Contents.of(weight, is_bound=True, is_written=before.values is not None)
            for weight, before in changes
        ]
        self._to_replay, self._thread = iter(self._effects), threading.get_ident()
        try:
            for weight, before in changes:
                before.apply(weight)
            yield
        finally:
            self._thread = None
            for (weight, _), contents in zip(changes, now, strict=True):
                contents.apply(weight)


@torch.compiler.disable
def _run(record: "weakref.ref[HookRecord]", hook: Callable[..., Any], *args: Any) -> Any:
    """The record's snapshots hold the stand-ins, and a circle would keep activations past the backward."""
    return found.run(hook, *args) if (found := record()) is not None else hook(*args)


class _StandIn(functools.partial[Any]):
    is_in_use = True
