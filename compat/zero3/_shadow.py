"""Changes an attribute of one object for a while, and leaves no trace of it."""

import contextlib

_ABSENT = object()


def shadow(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """Shadow an attribute on one instance until `undo` is closed."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    if before is _ABSENT:
        undo.callback(attributes.pop, name, None)
    else:
        undo.callback(attributes.__setitem__, name, before)
