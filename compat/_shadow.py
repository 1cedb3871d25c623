"""Changes an attribute of one object for a while, and leaves no trace of it."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()


@contextlib.contextmanager
def shadow(owner: object, name: str, value: object) -> Iterator[None]:
    """On this instance alone, and past any `__setattr__`."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
