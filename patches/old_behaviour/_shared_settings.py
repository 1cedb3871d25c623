"""Stand-ins for the context variables in which torch's config modules keep settings, and caches of them."""

import contextlib
import contextvars
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch.utils import _config_module

from compat._engine.callers import counts_as_torch, is_called_by_torch


class _Variable:
    """A thread's own value holds until `stamp` changes, and the common one otherwise."""

    def __init__(self, stock: contextvars.ContextVar[Any], common: Any) -> None:
        self.stock, self.common, self.stamp = stock, common, object()
        self._own = contextvars.ContextVar[tuple[object, Any]](stock.name, default=(None, None))

    def get(self) -> Any:
        stamp, value = self._own.get()
        return value if stamp is self.stamp else self.common

    def set(self, value: Any) -> Any:
        return self._own.set((self.stamp, value))

    def reset(self, token: Any) -> None:
        self._own.reset(token)


def _is_set_by_torch() -> bool:
    """A `config.patch` that decorates a function belongs to its author, whoever calls it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next(
        each for each in frames if each.f_globals.get("__name__") not in (__name__, _config_module.__name__)
    )
    if frame.f_globals is vars(contextlib) and frame.f_code.co_name == "inner":
        return counts_as_torch(str(getattr(frame.f_locals["func"], "__module__", "")))
    return is_called_by_torch(_config_module.__name__, "unittest.mock")


class _Setting(_Variable):
    def __init__(self, stock: contextvars.ContextVar[Any], caches: list[_Variable]) -> None:
        super().__init__(stock, stock.get())
        self._caches = caches

    def set(self, value: Any) -> Any:
        # The first read of a list or a set stores a copy, which the job may later add to.
        is_first_read = sys._getframe(1).f_code.co_name == "__getattr__"
        if is_first_read or not _is_set_by_torch():
            self.common = value
            for each in (self, *self._caches):
                each.stamp = object()
        return super().set(value)


def _modules() -> Iterator[Any]:
    return (
        each for each in list(sys.modules.values()) if issubclass(type(each), _config_module.ConfigModule)
    )


def share(module: Any) -> None:
    caches = {
        name: _Variable(each, contextvars.Context().run(each.get))
        for name, each in vars(module).items()
        if isinstance(each, contextvars.ContextVar)
    }
    vars(module).update(caches)
    for entry in module._config.values():
        if isinstance(entry.user_override, contextvars.ContextVar):
            entry.user_override = _Setting(entry.user_override, list(caches.values()))


def share_all() -> None:
    for module in _modules():
        share(module)


def stop_sharing() -> None:
    """The thread that calls this keeps its settings."""
    for module in _modules():
        for owner in (module, *module._config.values()):
            for name, each in list(vars(owner).items()):
                if isinstance(each, _Variable):
                    each.stock.set(each.get())
                    vars(owner)[name] = each.stock
