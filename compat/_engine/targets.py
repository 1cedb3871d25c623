"""Find what an edit points at, and check its signature."""

import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from compat._engine.errors import Mismatch

MISSING: Any = object()


@dataclass(frozen=True)
class Slot:
    """A name in a module or a class."""

    owner: Any
    name: str

    @classmethod
    def of(cls, target: str) -> "Slot":
        module, _, path = target.partition(":")
        *parents, name = path.split(".")
        owner = sys.modules[module]
        for parent in parents:
            owner = getattr(owner, parent, MISSING)
            if owner is MISSING:
                raise Mismatch(f"{parent} to exist", "no such name")
        return cls(owner, name)

    def get(self) -> Any:
        return inspect.getattr_static(self.owner, self.name, MISSING)

    def own(self) -> Any:
        """The value, unless it is only inherited."""
        return vars(self.owner).get(self.name, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)

    def function(self) -> Callable[..., Any]:
        value = self.get()
        if value is MISSING:
            raise Mismatch("a function", "no such name")
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, type) or not callable(value):
            raise Mismatch("a function", repr(value))
        return value

    def layers(self) -> Iterator[Any]:
        """The value, then whatever it says that it wraps."""
        value, seen = self.get(), set()
        while value is not MISSING and id(value) not in seen:
            seen.add(id(value))
            yield value
            value = getattr(value, "__wrapped__", MISSING)


def named_parameters(signature: inspect.Signature) -> tuple[list[str], list[str]]:
    """The names of the positional parameters, and of the keyword-only ones."""
    parameters = signature.parameters.values()
    return (
        [
            p.name
            for p in parameters
            if p.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        ],
        [p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY],
    )


def check_parameters(wrapper: Callable[..., Any], positional: list[str], keyword: list[str]) -> None:
    """The wrapper must take every call that a target with these parameters takes, under the same names."""
    signature = inspect.signature(wrapper)
    (_, *leading), named = named_parameters(signature)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    if (
        positional[: len(leading)] != leading
        or not set(named) <= {*positional, *keyword}
        or (len(positional) > len(leading) and Parameter.VAR_POSITIONAL not in kinds)
        or (set(keyword) - set(named) and Parameter.VAR_KEYWORD not in kinds)
    ):
        rest = ["..."] if kinds & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} else []
        raise Mismatch(
            f"the parameters ({', '.join(leading + named + rest)})", f"({', '.join(positional + keyword)})"
        )
