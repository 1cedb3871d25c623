"""Take back what a step did to an optimizer outside its `state`: its counters, groups and helpers."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from compat.patches.optimizers._summaries import PLAIN, is_helper, summarize, versions

Path = tuple[Any, ...]
_FOLLOWED = torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
_ABSENT = object()


def _slots(value: Any, path: Path, seen: set[int], is_own: bool) -> Iterator[tuple[Path, Any, Any]]:
    """Each dict and key within `value`. Of an unknown object, which may be a whole trainer, only the top."""
    if id(value) in seen:
        return
    if isinstance(value, list | tuple) and is_own:
        for index, member in enumerate(value):
            yield from _slots(member, (*path, index), seen, is_own)
        return
    is_followed = isinstance(value, _FOLLOWED) or (is_own and isinstance(value, dict))
    if is_followed or (is_own and is_helper(value)):
        seen.add(id(value))
        holder = value if isinstance(value, dict) else vars(value)
        for key, member in list(holder.items()):
            if isinstance(key, str) and key.startswith("_optimizer_") and key.endswith("_hooks"):
                continue
            place = (*path, id(key) if isinstance(key, torch.Tensor) else key)
            yield place, holder, key
            yield from _slots(member, place, seen, is_followed)


def _slots_of(optimizer: Any) -> dict[Path, tuple[Any, Any]]:
    return {path: (holder, key) for path, holder, key in _slots(optimizer, (), {id(optimizer.state)}, True)}


def inner_optimizers(optimizer: Any) -> list[Any]:
    values = [holder[key] for holder, key in _slots_of(optimizer).values()]
    return [member for member in _members(values) if isinstance(member, torch.optim.Optimizer)]


def _members(values: Iterable[Any]) -> list[Any]:
    return [member for value in values for member in (value if isinstance(value, list | tuple) else [value])]


def _is_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.ndim and not value.requires_grad


def _kept(value: Any) -> Any:
    if _is_scalar(value):
        return value.clone()
    if type(value) is list:
        return [_kept(member) for member in value]
    return copy.copy(value) if type(value) in (set, deque) else value


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is not type(now):
        return False
    if type(now) in (list, deque):
        return len(before) == len(now) and all(map(_is_same, before, now))
    if type(now) is set:
        return set(map(id, before)) == set(map(id, now))
    if isinstance(now, PLAIN) or (_is_scalar(now) and _is_scalar(before)):
        return summarize(before) == summarize(now)
    return before is now


class Attributes:
    """Build it before the step, and call `note_changes` after it."""

    def __init__(self, optimizer: Any) -> None:
        values = {path: holder[key] for path, (holder, key) in _slots_of(optimizer).items()}
        weights = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        self._before = {path: _kept(value) for path, value in values.items()}
        members = _members(values.values())
        self._buffers = [
            m for m in members if isinstance(m, torch.Tensor) and m.ndim and id(m) not in weights
        ]
        self._versions = versions(self._buffers)
        self._after: dict[Path, list[Any]] = {}
        self.can_restore = True

    def note_changes(self, optimizer: Any) -> None:
        slots = _slots_of(optimizer)
        for path, (holder, key) in slots.items():
            is_within_a_change = any(path[:length] in self._after for length in range(1, len(path)))
            if not is_within_a_change and not _is_same(self._before.get(path, _ABSENT), holder[key]):
                self._after[path] = summarize(holder[key])
        # We keep no copy of a buffer, as that would cost memory in every resume.
        self.can_restore = versions(self._buffers) == self._versions
        self._before = {path: self._before.get(path, _ABSENT) for path in self._after}
        self._buffers = []

    @property
    def changed(self) -> list[Any]:
        """The names that the step changed, apart from a scheduler's note that there was a step."""
        return [path[-1] for path in self._after if path[-1] != "_opt_called"]

    def hold_nothing_new(self, optimizer: Any) -> bool:
        """Whether each is as the step left it, or as the step found it."""
        now = {path: holder[key] for path, (holder, key) in _slots_of(optimizer).items()}
        return all(
            _is_same(self._before[path], now.get(path, _ABSENT)) or summarize(now.get(path)) == after
            for path, after in self._after.items()
        )

    def restore(self, optimizer: Any) -> None:
        for path, (holder, key) in _slots_of(optimizer).items():
            if path not in self._before:
                continue
            if self._before[path] is _ABSENT:
                del holder[key]
            else:
                holder[key] = self._before[path]
