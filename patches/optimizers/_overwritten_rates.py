"""Remember the settings that schedulers' constructors overwrote in an optimizer, until one is loaded."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from compat._engine.outcomes import mattered

_SCHEDULED = ("lr", "momentum", "betas")


class _Group:
    def __init__(self, group: dict[str, Any]) -> None:
        self.group = group
        self.before = {key: _copy(group[key]) for key in _SCHEDULED if key in group}
        self.note_written()

    def note_written(self) -> None:
        self._written = {key: (self.group[key], _version(self.group[key])) for key in self.before}

    def is_as_written(self, key: str) -> bool:
        """By identity, so that a job which sets an equal number has still set it."""
        value, version = self._written[key]
        return self.group.get(key) is value and _version(value) == version

    def put_back(self) -> None:
        for key in filter(self.is_as_written, self.before):
            if isinstance(self.group[key], torch.Tensor):
                self.group[key].detach().fill_(float(self.before[key]))
            else:
                self.group[key] = self.before[key]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


_overwritten: "weakref.WeakKeyDictionary[Any, list[_Group]]" = weakref.WeakKeyDictionary()
_being_overwritten: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _untouched(optimizer: Any) -> dict[int, _Group]:
    """By the identity of a group's dict, which loading the optimizer replaces."""
    known = _overwritten.get(optimizer, ())
    return {id(each.group): each for each in known if "lr" in each.before and each.is_as_written("lr")}


@contextlib.contextmanager
def overwriting(optimizer: Any) -> Iterator[None]:
    """Of several constructors in a row, the first saw the loaded rate."""
    if optimizer in _being_overwritten:
        yield
        return
    known = _untouched(optimizer)
    groups = [known.get(id(group)) or _Group(group) for group in optimizer.param_groups]
    _being_overwritten.add(optimizer)
    try:
        yield
    finally:
        _being_overwritten.remove(optimizer)
    for each in groups:
        each.note_written()
    _overwritten[optimizer] = groups


def put_back(scheduler: Any) -> None:
    optimizer = getattr(scheduler, "optimizer", None)
    if not isinstance(optimizer, torch.optim.Optimizer) or not (known := _untouched(optimizer)):
        return
    for group, reached in zip(optimizer.param_groups, getattr(scheduler, "_last_lr", ()), strict=False):
        if (found := known.get(id(group))) and float(found.before["lr"]) == float(reached):
            if float(group["lr"]) != float(reached):
                mattered("scheduler_resume_order", f"the resume would have lost the rate {float(reached):g}")
            found.put_back()
            _overwritten[optimizer].remove(found)
