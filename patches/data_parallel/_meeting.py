"""Let the ranks of a process group find out, without a collective, whether all of them have come to a call.

They meet in the group's store, and wait there as long as a collective would, since a rank may just be slow.
A rank that has gone on to another collective or to its exit will never come. It cannot say so itself, so a
thread says it. That thread turns to the store only while its rank starts no collectives.
"""

import contextlib
import json
import os
import sys
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

_SECONDS_BETWEEN_LOOKS = 1.0
_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_RUN = "compat_run"
# The store's host may have exited, or the group been destroyed, and then nobody waits.
_GONE = (RuntimeError, ValueError, KeyError)
_ALL_CAME, _SOME_ABSENT = b"all", b"some"

# By process group, the number of its first meeting that may still be open.
_next_meeting: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_answering: "weakref.WeakKeyDictionary[Any, _Answerer]" = weakref.WeakKeyDictionary()
_named: "weakref.WeakSet[Any]" = weakref.WeakSet()


def name_this_run(group: Any) -> None:
    """Call it before a collective. A store may outlive a restart, with the keys of earlier meetings."""
    if group not in _named:
        _named.add(group)
        if group.rank() == 0:
            distributed_c10d._get_process_group_store(group).set(_RUN, uuid.uuid4().hex)


def wait_for_name(group: Any) -> None:
    distributed_c10d._get_process_group_store(group).wait([_RUN], _timeout(group))


def _store(group: Any) -> Any:
    store = distributed_c10d._get_process_group_store(group)
    run = store.get(_RUN).decode() if store.check([_RUN]) else ""
    return dist.PrefixStore(f"compat_meeting/{run}", store)


def _collectives_started(group: Any) -> list[int]:
    counts = []
    world: Any = dist.group.WORLD
    for each in (group, world):
        try:
            counts.append(each._get_sequence_number_for_group())
        except RuntimeError:  # this backend keeps no count
            counts.append(0)
    return counts


def _may_be_in_collective(group: Any, thread: int, modules: tuple[str, ...]) -> bool:
    """Gloo also counts messages between two ranks, but its collectives keep the job's thread waiting."""
    if "nccl" in dist.get_backend(group) or "gloo" not in dist.get_backend(group):
        return True
    innermost = sys._current_frames().get(thread)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    calls = {frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") in modules}
    return bool(calls) and calls.isdisjoint(("send", "recv"))


def _timeout(group: Any) -> Any:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def meet(group: Any, subject: str, synchronize: Callable[[], object]) -> bool:
    """Wait for the other ranks. False, on each that came, if some do not, or come for another subject."""
    if group not in _next_meeting:
        synchronize()  # once a collective has ended, the first rank has named this run
    store, number = _store(group), _next_meeting.get(group, 0)
    while store.check([f"outcome/{number}"]):  # this rank was absent from it
        number += 1
    _next_meeting[group] = number + 1
    outcome = f"outcome/{number}"
    if store.compare_set(f"subject/{number}", "", subject) != subject.encode():
        store.compare_set(outcome, "", _SOME_ABSENT)
    arrivals = store.add(f"arrivals/{number}", 1)
    if arrivals == group.size():
        store.compare_set(outcome, "", _ALL_CAME)
        for key in ("subject", "arrivals", "outcome") if number else ():
            store.delete_key(f"{key}/{number - 1}")
    elif arrivals == 1:
        store.set("open", json.dumps([number, _collectives_started(group)]))
        if store.check(["exited"]):
            store.compare_set(outcome, "", _SOME_ABSENT)
    with contextlib.suppress(RuntimeError):
        store.wait([outcome], _timeout(group))
    return store.compare_set(outcome, "", _SOME_ABSENT) == _ALL_CAME


def _decline(group: Any, store: Any, started: list[int] | None) -> None:
    """End an open meeting if this rank is past it: by these counts of collectives, or else in any case."""
    if store.check(["open"]):
        number, theirs = json.loads(store.get("open"))
        is_past = started is None or any(ours > each for ours, each in zip(started, theirs, strict=True))
        if is_past and number >= _next_meeting.get(group, 0):
            store.compare_set(f"outcome/{number}", "", _SOME_ABSENT)


class _Answerer(threading.Thread):
    def __init__(self, group: Any, is_awaited: Callable[[], bool], waits_in: tuple[str, ...]) -> None:
        super().__init__(name="compat-meeting", daemon=True)
        self.group, self.is_awaited = weakref.ref(group), is_awaited
        self.waits_in = (*_COLLECTIVES, *waits_in)
        self.process, self.job, self.is_over = os.getpid(), threading.get_ident(), threading.Event()

    def run(self) -> None:
        before = None
        with contextlib.suppress(*_GONE):
            while not self.is_over.wait(_SECONDS_BETWEEN_LOOKS) and (group := self.group()) is not None:
                if (started := _collectives_started(group)) == before and _may_be_in_collective(
                    group, self.job, self.waits_in
                ):
                    _decline(group, _store(group), started)
                before, group = started, None

    def stop(self) -> None:
        self.is_over.set()
        self.join(_SECONDS_BETWEEN_LOOKS)


def answer_in_background(group: Any, is_awaited: Callable[[], bool], waits_in: tuple[str, ...] = ()) -> None:
    """`is_awaited` says, when this rank leaves, whether others may be about to meet.

    `waits_in` names further modules whose code may wait for a collective.
    """
    if group not in _answering:
        _answering[group] = _Answerer(group, is_awaited, waits_in)
        _answering[group].start()


def leave(group: Any = None) -> None:
    """Tell the ranks of this group, or of all groups, that this rank will come to no more meetings."""
    # A forked child has copies of the threads, but is no rank.
    for each in [
        each for each in _answering if group in (None, each) and _answering[each].process == os.getpid()
    ]:
        answerer = _answering.pop(each)
        answerer.stop()
        with contextlib.suppress(*_GONE):
            if answerer.is_awaited():
                store = _store(each)
                store.set("exited", "")
                _decline(each, store, None)


def stop_answering() -> None:
    while _answering:
        _answering.popitem()[1].stop()


# A child of `multiprocessing` skips `atexit`, but not this. It is refused once the main thread has ended.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(leave)  # type: ignore[attr-defined]
