"""Let the ranks of a process group find out, without a collective, whether all of them have come to a call.

They meet in the group's store, and wait there as long as a collective would, since a rank may just be slow.
A rank that has gone on to another collective or to its exit will never come. It cannot say so itself, so a
thread says it. That thread turns to the store only while its rank starts no collectives.
"""

import contextlib
import json
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

_SECONDS_BETWEEN_LOOKS = 1.0
_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_ALL_CAME, _SOME_ABSENT = b"all", b"some"

# By process group, the number of its first meeting that may still be open.
_next_meeting: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_answering: "weakref.WeakKeyDictionary[Any, threading.Thread]" = weakref.WeakKeyDictionary()


def _store(group: Any) -> Any:
    return dist.PrefixStore("compat_meeting", distributed_c10d._get_process_group_store(group))


def _collectives_started(group: Any) -> list[int]:
    counts = []
    world: Any = dist.group.WORLD
    for each in (group, world):
        try:
            counts.append(each._get_sequence_number_for_group())
        except RuntimeError:  # this backend keeps no count
            counts.append(0)
    return counts


def _may_be_in_collective(group: Any) -> bool:
    """Gloo also counts messages between two ranks, but its collectives keep the main thread waiting."""
    if "nccl" in dist.get_backend(group) or "gloo" not in dist.get_backend(group):
        return True
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    calls = {frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") in _COLLECTIVES}
    return bool(calls) and calls.isdisjoint(("send", "recv"))


def _timeout(group: Any) -> Any:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def meet(group: Any, subject: str) -> bool:
    """Wait for the other ranks. False, on each that came, if some do not, or come for another subject."""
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


def _answer(reference: Callable[[], Any], store: Any, is_awaited: Callable[[], bool]) -> None:
    main, before = threading.main_thread(), None
    # The store's host may have exited, or the group been destroyed, and then nobody waits.
    with contextlib.suppress(RuntimeError, ValueError):
        while True:
            main.join(_SECONDS_BETWEEN_LOOKS)
            group = reference()
            if group is not None and _answering.get(group) is not threading.current_thread():
                return
            if not main.is_alive() or group not in distributed_c10d._world.pg_map:
                break
            if (started := _collectives_started(group)) == before and _may_be_in_collective(group):
                _decline(group, store, started)
            before, group = started, None
        if group is not None and is_awaited():
            store.set("exited", "")
            _decline(group, store, None)


def answer_in_background(group: Any, is_awaited: Callable[[], bool]) -> None:
    """`is_awaited` says, when this rank exits, whether others may be about to meet."""
    if group not in _answering:
        arguments = (weakref.ref(group), _store(group), is_awaited)
        _answering[group] = threading.Thread(target=_answer, args=arguments, name="compat-meeting")
        _answering[group].start()


def stop_answering() -> None:
    _answering.clear()
