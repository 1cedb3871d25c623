"""Remember the settings that schedulers' constructors overwrote in an optimizer, until one is loaded."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from compat._engine.outcomes import mattered

_SCHEDULED = ("lr", "momentum", "betas")


class _Group:
    """It goes by its place, as accelerate saves and loads an optimizer, which replaces the groups' dicts."""

    def __init__(self, group: dict[str, Any]) -> None:
        self.before = {key: _copy(group[key]) for key in _SCHEDULED if group.get(key) is not None}
        self.note_written(group)

    def note_written(self, group: dict[str, Any]) -> None:
        self._group, self._written = group, {key: (group[key], _version(group[key])) for key in self.before}

    def is_as_written(self, group: dict[str, Any], key: str) -> bool:
        """By identity, so that a job which sets an equal number has still set it."""
        (value, version), now = self._written[key], group.get(key)
        is_copy = group is not self._group and isinstance(now, torch.Tensor) and float(now) == float(value)
        return (now is value or is_copy) and _version(value) == version

    def put_back(self, group: dict[str, Any]) -> None:
        for key in [key for key in self.before if self.is_as_written(group, key)]:
            if isinstance(group[key], torch.Tensor):
                group[key].detach().fill_(float(self.before[key]))
            else:
                group[key] = self.before[key]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _version(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


_overwritten: "weakref.WeakKeyDictionary[Any, dict[int, _Group]]" = weakref.WeakKeyDictionary()
_being_overwritten: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _untouched(optimizer: Any) -> dict[int, _Group]:
    known = _overwritten.get(optimizer, {})
    return {
        place: known[place]
        for place, group in enumerate(optimizer.param_groups)
        if place in known and "lr" in known[place].before and known[place].is_as_written(group, "lr")
    }


@contextlib.contextmanager
def overwriting(optimizer: Any) -> Iterator[None]:
    """Of several constructors in a row, the first saw the loaded rate."""
    if optimizer in _being_overwritten:
        yield
        return
    known = {place: _Group(group) for place, group in enumerate(optimizer.param_groups)}
    known |= _untouched(optimizer)
    _being_overwritten.add(optimizer)
    try:
        yield
    finally:
        _being_overwritten.remove(optimizer)
    for each, group in zip(known.values(), optimizer.param_groups, strict=False):
        each.note_written(group)
    _overwritten[optimizer] = known


def put_back(scheduler: Any) -> None:
    optimizer = getattr(scheduler, "optimizer", None)
    if not isinstance(optimizer, torch.optim.Optimizer) or not (known := _untouched(optimizer)):
        return
    for place, reached in enumerate(getattr(scheduler, "_last_lr", ())):
        if place in known and reached is not None and float(known[place].before["lr"]) == float(reached):
            group = optimizer.param_groups[place]
            if float(group["lr"]) != float(reached):
                mattered("scheduler_resume_order", f"the resume would have lost the rate {float(reached):g}")
            _overwritten[optimizer].pop(place).put_back(group)
