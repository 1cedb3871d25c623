"""Make a checkpoint's second pass choose among a function's compiled graphs as its first pass did.

Dynamo takes the first graph whose guards hold, and tries the one that it used last first. We add a guard to
each graph of a function that has several. One that is compiled while checkpoints wait for their backward
gives way to older graphs in those. Any graph gives way in a second pass to another that ran in the first.
"""

import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Any

import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils import checkpoint

from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

_OTHER_GRAPH = "a checkpoint would have run another graph than its forward"

# Torch's record of a checkpointed call. It lives until the backward has used it.
waiting: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
_graphs: weakref.WeakSet["_Graph"] = weakref.WeakSet()
# Functions that got a further graph while no checkpoint waited. A job without any gets no guard.
_unlinked: list[weakref.ref[CodeType]] = []
# Held while one graph's guard runs the guards of others, whose own must then not ask back.
_asking = threading.Lock()


def _running_checkpoints() -> tuple[list[Any], list[Any]]:
    """Those in whose first pass this thread is, and those in whose second."""
    first: list[Any] = []
    second: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is vars(checkpoint):
            # The first pass keeps the record in a suspended generator.
            suspended = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            first.append(suspended and suspended.f_locals.get("new_frame"))
            second.append(frame.f_locals.get("frame"))
        frame = frame.f_back
    return _records(first), _records(second)


def _records(found: list[Any]) -> list[Any]:
    return [record for record in found if isinstance(record, checkpoint._CheckpointFrame)]


def _setting(entry: Any) -> tuple[Any, Any]:
    """What Dynamo compares before it runs any guard."""
    return entry.guard_manager.compat_backend, getattr(entry, "isolate_recompiles_id", None)


class _Graph:
    """One of a function's compiled graphs. It is its own last guard."""

    def __init__(self, code: CodeType, guards: Any) -> None:
        self.code, self.guards = weakref.ref(code), weakref.ref(guards)
        self.older: weakref.WeakSet[Any] = weakref.WeakSet()
        self.unknown_to: weakref.WeakSet[Any] = weakref.WeakSet()
        # The newer graphs that gave way to this one. In stock, this one would never have run again.
        self.successors: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self.siblings: weakref.WeakSet[_Graph] = weakref.WeakSet()
        # The checkpoints whose first pass ran this graph.
        self.ran_in: weakref.WeakSet[Any] = weakref.WeakSet()
        description = ["the graph that this checkpoint's forward ran (compat's checkpoint_recompile)"]
        guards.root.add_epilogue_lambda_guard(self, description, *[None] * torch_matches(">=2.11"))
        _graphs.add(self)

    @staticmethod
    def of(code: CodeType, guards: Any) -> "_Graph":
        return next((graph for graph in _graphs if graph.guards() is guards), None) or _Graph(code, guards)

    def __call__(self, frame_locals: Any) -> bool:
        if not (waiting or self.successors) or not _asking.acquire(blocking=False):
            return True
        try:
            with torch._C._EnableTorchFunction():  # Dynamo has turned it off for the last guards
                first, second = _running_checkpoints() if waiting else ([], [])
                holds = self._repeats_first_pass(frame_locals, second)
                if holds is None:
                    holds = not self._gives_way(frame_locals, first + second)
                self.ran_in |= first if holds else []
                return holds
        finally:
            _asking.release()

    def _repeats_first_pass(self, frame_locals: Any, repeated: list[Any]) -> bool | None:
        """None unless exactly one of the graphs that fit is known to have run in the innermost one."""
        ran = [graph.guards() for graph in self.siblings if repeated and repeated[0] in graph.ran_in]
        other_fits = any(guards.check(frame_locals) for guards in self._available(ran))
        if not repeated or other_fits == (repeated[0] in self.ran_in):
            return None
        if other_fits:
            mattered("checkpoint_recompile", _OTHER_GRAPH)
        return not other_fits

    def _gives_way(self, frame_locals: Any, running: list[Any]) -> bool:
        if not self.unknown_to.isdisjoint(running):
            matches = [guards for guards in self._available(self.older) if guards.check(frame_locals)]
            for guards in matches:
                _Graph.of(self.code(), guards).successors.add(self)  # type: ignore[arg-type]
                mattered("checkpoint_recompile", _OTHER_GRAPH)
            if matches:
                self.unknown_to |= running  # an inner checkpoint is recomputed without the outer one
                return True
        known = [graph.guards() for graph in self.successors if graph.unknown_to.isdisjoint(running)]
        return any(guards.check(frame_locals) for guards in self._available(known))

    def _available(self, candidates: Any) -> list[Any]:
        """Those of these graphs that Dynamo would go on to try."""
        entries = _debug_get_cache_entry_list(self.code()) if candidates else []  # type: ignore[arg-type]
        own = [_setting(entry) for entry in entries if entry.guard_manager is self.guards()]
        return [e.guard_manager for e in entries if e.guard_manager in candidates and _setting(e) in own]


def _innermost(backend: Any) -> Any:
    inner = getattr(
        backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)
    )
    return backend if inner is None else _innermost(inner)


def _known_graphs(code: CodeType) -> list[Any]:
    every = [entry.guard_manager for entry in _debug_get_cache_entry_list(code)]
    return [guards for guards in every if hasattr(guards, "compat_backend")]


def _link(code: CodeType, every: list[Any]) -> None:
    graphs = [_Graph.of(code, guards) for guards in every]
    for graph in graphs:
        graph.siblings |= (other for other in graphs if other is not graph)


def note_new_graph(code: CodeType, guards: Any, backend: Any) -> None:
    guards.compat_backend = _innermost(backend)
    if not (older := _known_graphs(code)):
        return
    if not waiting:
        _unlinked.append(weakref.ref(code))
        return
    _link(code, [*older, guards])
    graph = _Graph.of(code, guards)
    graph.older |= older
    # `keyrefs` is safe while another thread adds one.
    graph.unknown_to |= filter(None, [reference() for reference in waiting.keyrefs()])


def note_checkpoint(record: Any) -> None:
    waiting[record] = None
    while _unlinked:
        if code := _unlinked.pop()():
            _link(code, _known_graphs(code))


def forget() -> None:
    """Guards cannot be removed, but now they always hold."""
    waiting.clear()
    _unlinked.clear()
    for graph in _graphs:
        graph.unknown_to.clear()
        graph.successors.clear()
        graph.siblings.clear()
