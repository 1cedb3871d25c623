"""Edits that bind a name: wrapping a function, and providing a missing name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.errors import Mismatch
from compat._engine.stand_in import Function, LastConstructor, StandIn
from compat._engine.targets import MISSING, Slot, check_parameters, named_parameters

# These run with Dynamo watching, under compiled autograd or in a compiled DDP module.
_NEVER_COMPILED = ("torch._dynamo.", "torch._subclasses.", "torch.nn.parallel.")


class _WrappedSlot:
    """One stand-in serves all our wrappers of a name, so that they can leave in any order."""

    def __init__(self, slot: Slot, signature: inspect.Signature | None) -> None:
        self.slot, self.before, self.original = slot, slot.own(), slot.function()
        self.wrappers: list[Wrapped] = []
        self.passer = StandIn(self.original, signature)
        stand_in = self.passer.function
        # Dynamo skips torch's frames, but would compile ours.
        if (getattr(self.original, "__module__", None) or "").startswith(_NEVER_COMPILED):
            stand_in = torch._disable_dynamo(stand_in)
        kind = type(slot.get())
        self.bound: Any = stand_in
        if kind in (staticmethod, classmethod):
            self.bound = kind(stand_in)
        elif self.original is object.__init__:
            self.bound = LastConstructor(slot.owner, stand_in)
        elif isinstance(slot.owner, type) and not hasattr(kind, "__get__"):
            self.bound = staticmethod(stand_in)
        self.stand_in = stand_in
        slot.set(self.bound)

    def relink(self) -> None:
        chain = functools.reduce(lambda inner, w: _link(w.wrapper, inner), self.wrappers, self.original)
        self.passer.send_to(chain, same_parameters=any(w.same_parameters for w in self.wrappers))

    def is_reached(self) -> bool:
        return any(layer is self.stand_in for layer in self.slot.layers())


def _link(wrapper: Function, inner: Function) -> Function:
    return lambda *args, **kwargs: wrapper(inner, *args, **kwargs)


_wrapped_slots: dict[Slot, _WrappedSlot] = {}


class Wrapped:
    def __init__(self, slot: Slot, wrapper: Function, same_parameters: bool) -> None:
        original = slot.function()
        innermost = inspect.unwrap(original)
        # A C function shows no signature. The method of a pybind class holds one as `__func__`.
        is_builtin = inspect.isbuiltin(getattr(innermost, "__func__", innermost))
        signature = None if is_builtin else inspect.signature(original)
        if signature is not None:
            check_parameters(wrapper, *named_parameters(signature))
        if slot not in _wrapped_slots or not _wrapped_slots[slot].is_reached():
            _wrapped_slots[slot] = _WrappedSlot(slot, signature)
        self.wrapper, self.shared = wrapper, _wrapped_slots[slot]
        self.same_parameters = same_parameters
        self.shared.wrappers.append(self)
        self.shared.relink()

    def in_force(self) -> bool:
        return self.shared.is_reached()

    def undo(self) -> None:
        shared = self.shared
        shared.wrappers.remove(self)
        shared.relink()
        # Beneath another library's wrapper the stand-in stays, and only passes calls on.
        if not shared.wrappers and shared.slot.own() is shared.bound:
            shared.slot.set(shared.before)


class Provided:
    def __init__(self, slot: Slot, build: Callable[[], Any]) -> None:
        if slot.get() is not MISSING:
            raise Mismatch("the name to be missing", repr(slot.get()))
        self.slot, self.value = slot, build()
        slot.set(self.value)

    def in_force(self) -> bool:
        return any(layer is self.value for layer in self.slot.layers())

    def undo(self) -> None:
        if self.slot.own() is self.value:
            self.slot.set(MISSING)
