"""Run a block that has no plan under a checkpoint whose second run repeats the first, and leaves no trace."""

import contextlib
import copy
import functools
import inspect
import random
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from compat._shadow import shadow
from compat.huggingface import _foreign, _step, _transformers
from compat.huggingface._blocks.hooks import HookRecord
from compat.huggingface._plan import Obstacle, Way
from compat.huggingface._snapshot import Snapshot

Checkpoint = Callable[..., Any]


class _Stream:
    """Marks the place of the block's input, which only the checkpoint may hold."""


def why_unsafe(block: nn.Module, inputs: Any, users: Checkpoint | None) -> Obstacle | None:
    """Where a second run could differ from the first, or be seen."""
    if torch._C._are_functorch_transforms_active():
        return Obstacle("it runs under torch.func, which allows no checkpoint", Way.AS_BEFORE)
    if _foreign.has_global_hooks():
        return Obstacle("there are hooks on all modules, which a checkpoint would run twice", Way.AS_BEFORE)
    if any(isinstance(each, Cache) and not _transformers.only_grows(each) for each in tree_leaves(inputs)):
        return Obstacle("the call has a cache that is written in place", Way.AS_BEFORE)
    if "context_fn" in getattr(users, "keywords", {}) and any(_foreign.hooks_inside(block)):
        return Obstacle("it has hooks inside a selective checkpoint", Way.AS_BEFORE)
    return None


def _copied(inputs: Any) -> Any:
    """A block may write to its cache, and to a dict that it shares with later blocks."""

    def copy_of(value: Any) -> Any:
        return _transformers.copy_of_cache(value) if isinstance(value, Cache) else copy.copy(value)

    return tree_map_only((Cache, UserDict), copy_of, inputs)


@contextlib.contextmanager
def _pythons_random_state(state: Any) -> Iterator[None]:
    now = random.getstate()
    random.setstate(state)
    try:
        yield
    finally:
        random.setstate(now)


def _as_now(*namespaces: Any) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Functions and modes that are in force now. The user's `with` block may end before the backward."""
    functions = [
        (each, name, value) for each in namespaces for name, value in vars(each).items() if callable(value)
    ]
    modes = torch.overrides._get_current_function_mode_stack() if _foreign.has_function_mode() else []

    @contextlib.contextmanager
    def in_force() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for namespace, name, value in functions:
                if vars(namespace).get(name) is not value:
                    stack.enter_context(shadow(namespace, name, value))
            for mode in modes:
                if mode not in torch.overrides._get_current_function_mode_stack():
                    stack.enter_context(mode)
            yield

    return in_force


class _Runs:
    def __init__(self, block: nn.Module, forward: Callable[..., Any], inputs: Any, stream: Tensor) -> None:
        self._block, self._forward, self._inputs = block, forward, inputs
        self._copies = tree_map_only(
            Tensor, lambda each: _Stream() if each is stream else each, _copied(inputs)
        )
        self._as_it_was: list[Callable[[], contextlib.AbstractContextManager[Any]]] = []
        self._is_whole, self.kept_bytes = True, 0

    def __call__(self, stream: Tensor) -> Any:
        return self._again(stream) if self._inputs is None else self._first(stream)

    def _first(self, stream: Tensor) -> Any:
        (args, kwargs), self._inputs = self._inputs, None
        hooks, state = HookRecord(self._block, stream.device), random.getstate()
        functions = _as_now(F, inspect.getmodule(type(self._block).forward) or F)
        with hooks.recording():
            snapshot = Snapshot(self._block.modules(), stream.nbytes)
            result = self._forward(*args, **kwargs)
        self._is_whole, self.kept_bytes = snapshot.settle(), hooks.kept_bytes
        self._as_it_was = [
            snapshot.restored,
            hooks.replaying,
            functions,
            functools.partial(_step.running, None),
            functools.partial(_transformers.recording, ()),
        ]
        if random.getstate() != state:
            self._as_it_was.append(functools.partial(_pythons_random_state, state))
        return result

    def _again(self, stream: Tensor) -> Any:
        if not self._is_whole:
            raise RuntimeError(
                f"{type(self._block).__name__} overwrites a large weight in its forward, so "
                "compat.huggingface cannot run it under checkpointing: write to it before the step"
            )
        args, kwargs = tree_map_only(_Stream, lambda _: stream, _copied(self._copies))
        with contextlib.ExitStack() as stack:
            for context in self._as_it_was:
                stack.enter_context(context())
            return self._forward(*args, **kwargs)


class Outcome(NamedTuple):
    result: Any
    # What hooks returned or wrote, which the second run is given.
    kept_bytes: int


def run(
    block: nn.Module, forward: Callable[..., Any], inputs: Any, stream: Tensor, users: Checkpoint | None
) -> Outcome:
    """The user's own checkpoint may have a policy or offload. A reentrant one can lose gradients."""
    runs = _Runs(block, forward, inputs, stream)
    if users and getattr(users, "keywords", {}).get("use_reentrant") is False:
        return Outcome(users(runs, stream), runs.kept_bytes)
    return Outcome(checkpoint(runs, stream, use_reentrant=False), runs.kept_bytes)
