"""Wrappers that accept an argument which torch has dropped. `check` reads them to know what is mended."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]

_announced: set[tuple[str, str]] = set()


def _drop(value: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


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
        by_position = self.position == len(args) - 1
        if by_position == (self.name in kwargs) or self._is_torchs(original, by_position):
            return original(*args, **kwargs)
        self.announce()
        if by_position:
            return self.honour(args[-1], original, *args[:-1], **kwargs)
        value = kwargs.pop(self.name)
        return self.honour(value, original, *args, **kwargs)

    def _is_torchs(self, original: Function, by_position: bool) -> bool:
        """A later torch may give the name or the position a meaning of its own."""
        if torch.compiler.is_compiling():  # Dynamo cannot read signatures on every release
            return False
        parameters = inspect.signature(original).parameters
        positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return self.name in parameters or (by_position and len(positional) > (self.position or 0))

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
