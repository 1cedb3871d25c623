"""The edit that gives a parameter its old default, for every caller but torch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compat._engine.callers import is_called_by_torch
from compat._engine.errors import Mismatch
from compat._engine.targets import Slot
from compat._engine.wrap_source import WrappedSource


@dataclass(frozen=True, eq=False, repr=False)
class _NotGiven:
    """It acts as the old value for whoever reads the signature."""

    old: Any

    def __bool__(self) -> bool:
        return bool(self.old)

    def __eq__(self, other: object) -> bool:
        return other is self or self.old == other

    def __hash__(self) -> int:
        return hash(self.old)

    def __repr__(self) -> str:
        return repr(self.old)


class Defaulted(WrappedSource):
    """It edits the function itself, and so reaches modules that imported it by name."""

    def __init__(self, slot: Slot, name: str, old: Any) -> None:
        self._function, self._name = inspect.unwrap(slot.function()), name
        parameter = inspect.signature(self._function).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            raise Mismatch(f"a parameter {name} with a default", "none")
        self._today, not_given = parameter.default, _NotGiven(old)

        def fill_in(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            value = self._today if is_called_by_torch() else old
            given = [value if each is not_given else each for each in args]
            return original(
                *given, **{key: value if each is not_given else each for key, each in kwargs.items()}
            )

        super().__init__(slot, fill_in, "")
        self._set_default(not_given)

    def _set_default(self, value: Any) -> None:
        function, code = self._function, self._function.__code__
        if self._name in (function.__kwdefaults__ or ()):
            function.__kwdefaults__[self._name] = value  # in place, as a stand-in shares the dict
        else:
            defaults = list(function.__defaults__)
            defaults[code.co_varnames.index(self._name) - code.co_argcount] = value
            function.__defaults__ = tuple(defaults)
        for stand_in in self.slot.layers():
            if stand_in is not function and "__signature__" in vars(stand_in):
                stand_in.__signature__ = inspect.signature(function)

    def undo(self) -> None:
        self._set_default(self._today)
        super().undo()
