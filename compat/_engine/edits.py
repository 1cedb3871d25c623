"""Make a patch's edits, all or none."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from compat._engine.alias import Aliased
from compat._engine.declaration import Alias, AutogradKernel, Edit, OldDefault, Provide, Splice, Wrap
from compat._engine.errors import Mismatch, PatchError
from compat._engine.rebind import Provided, Wrapped
from compat._engine.splice import Spliced
from compat._engine.targets import Slot
from compat._engine.wrap_source import WrappedSource


class MadeEdit(Protocol):
    def in_force(self) -> bool: ...

    def undo(self) -> None: ...


def with_options(function: Callable[..., Any], options: Any) -> Callable[..., Any]:
    return function if options is None else functools.partial(function, options)


def make_edit(edit: Edit, options: Any = None) -> MadeEdit:
    if isinstance(edit, Alias):
        return Aliased(edit)
    if isinstance(edit, AutogradKernel):
        from compat._engine.autograd_kernel import Registered

        return Registered(edit.target.partition(":")[2], with_options(edit.wrapper, options))
    target, _, nested = edit.target.partition(".<locals>.")
    slot = Slot.of(target)
    if isinstance(edit, OldDefault):
        from compat._engine.old_default import Defaulted

        return Defaulted(slot, edit.parameter, edit.value)
    if isinstance(edit, Provide):
        return Provided(slot, with_options(edit.build, options))
    if isinstance(edit, Splice):
        return Spliced(slot, edit.rewrite, edit.hook and with_options(edit.hook, options))
    assert isinstance(edit, Wrap)
    if edit.in_place or nested:
        return WrappedSource(slot, with_options(edit.wrapper, options), nested)
    return Wrapped(slot, with_options(edit.wrapper, options), edit.same_parameters)


def make_edits(edits: Iterable[Edit], options: Any) -> list[tuple[Edit, MadeEdit]]:
    made: list[tuple[Edit, MadeEdit]] = []
    for edit in edits:
        try:
            made.append((edit, make_edit(edit, options)))
        except Exception as error:
            undo_edits(made)
            cause = error if isinstance(error, Mismatch) else repr(error)
            raise PatchError(f"{edit.target}: {cause}") from error
    return made


def undo_edits(made: list[tuple[Edit, MadeEdit]]) -> None:
    while made:
        made.pop()[1].undo()
