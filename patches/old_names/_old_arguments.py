"""Wrappers that accept an argument which torch has dropped. `check` reads them to know what is mended."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from compat._engine.targets import named_parameters

Function = Callable[..., Any]

_announced: set[tuple[str, str]] = set()


def _drop(value: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _own_parameters(original: Function) -> tuple[list[str], list[str]]:
    """A later torch may give an old name or position a meaning of its own."""
    # Dynamo cannot read signatures on every release.
    return ([], []) if torch.compiler.is_compiling() else named_parameters(inspect.signature(original))


@dataclass(frozen=True)
class OldArgument:
    """For a `Wrap`. Calls that pass `name` go to `honour(value, original, *other_args, **other_kwargs)`."""

    name: str
    # Whose it was, for the warning.
    owner: str
    honour: Function = _drop
    # Its index among the positional arguments, `self` included, if it was the last of them.
    position: int | None = None

    def __call__(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        by_position = self.position == len(args) - 1 and len(_own_parameters(original)[0]) < len(args)
        if by_position == (self.name in kwargs) or any(self.name in own for own in _own_parameters(original)):
            return original(*args, **kwargs)
        self.announce()
        if by_position:
            return self.honour(args[-1], original, *args[:-1], **kwargs)
        value = kwargs.pop(self.name)
        return self.honour(value, original, *args, **kwargs)

    def announce(self) -> None:
        if not torch.compiler.is_compiling() and (self.owner, self.name) not in _announced:
            _announced.add((self.owner, self.name))
            logging.getLogger("compat").warning(
                "compat: the argument %s of %s is gone from torch %s, and works only through this package. "
                "`python -m compat check` finds its uses",
                self.name,
                self.owner,
                torch.__version__,
            )
