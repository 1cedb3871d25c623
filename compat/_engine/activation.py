"""One application of one patch: pending until its modules are loaded, then applied or failed."""

import dataclasses
import functools
import importlib
import logging
import sys
from typing import Any

from compat._engine.declaration import Edit, Patch, edits_here
from compat._engine.edits import MadeEdit, make_edits, undo_edits, with_options
from compat._engine.errors import PatchError
from compat._engine.report import State

log = logging.getLogger("compat")


class Activation:
    def __init__(self, patch: Patch, options: Any) -> None:
        self.patch, self.options = patch, options
        self._edits = edits_here(patch)
        self.modules = list(dict.fromkeys(edit.module for edit in self._edits))
        self.waiting_for = list(self.modules)
        self.failure = ""
        self._made: list[tuple[Edit, MadeEdit]] = []
        self._is_applied = False

    def advance(self, loaded: set[str]) -> None:
        """Make the edits if all their modules are there. Never raises: it runs inside others' imports."""
        if not self.waiting_for:
            return
        self.waiting_for = [module for module in self.modules if module not in loaded]
        if self.waiting_for:
            return
        try:
            self._made = make_edits(self._edits, self.options)
            self._run_on_apply()
        except PatchError as error:
            self.fail(str(error))
        else:
            self._is_applied = True
            log.debug("applied %s", self.patch.name)

    def _run_on_apply(self) -> None:
        if self.patch.on_apply is None:
            return
        try:
            with_options(self.patch.on_apply, self.options)()
        except Exception as error:
            undo_edits(self._made)
            raise PatchError(f"on_apply raised {error!r}") from error

    def import_modules(self) -> None:
        for module in self.waiting_for:
            try:
                importlib.import_module(module)
            except Exception as error:
                self.fail(f"{module}: expected a module that imports, found {error!r}")
                return

    def fail(self, reason: str) -> None:
        self.failure, self.waiting_for = reason, []
        log.warning("compat: %s was not applied, and torch is as it was. %s", self.patch.name, reason)

    def undo(self) -> None:
        undo_edits(self._made)
        was_applied, self._is_applied = self._is_applied, False
        if was_applied and self.patch.on_revert is not None:
            try:
                with_options(self.patch.on_revert, self.options)()
            except Exception as error:
                # Raising would stop `revert_all` halfway, and hide an exception that is leaving `applied`.
                log.warning("compat: %s was reverted, but its on_revert raised %r", self.patch.name, error)

    def state(self) -> tuple[State, str]:
        if self.failure:
            return State.FAILED, self.failure
        if self.waiting_for:
            return State.PENDING, f"applies when {self.waiting_for[0]} is imported"
        for edit, made in self._made:
            if not made.in_force():
                return State.DISPLACED, f"something else has replaced our edit of {edit.target}"
        return State.APPLIED, self.patch.summary

    def option_values(self) -> dict[str, Any]:
        return dataclasses.asdict(self.options) if self.options else {}

    def fingerprint(self) -> str:
        """Names the code that runs. A pending patch counts as applied: it will be before it matters."""
        details = [f"{name}={value!r}" for name, value in self.option_values().items()]
        details += [self.patch.version] * bool(self.patch.version)
        if self.patch.cache_key and (text := with_options(self.patch.cache_key, self.options)()):
            details.append(text)
        details += ["displaced"] * (self.state()[0] is State.DISPLACED)
        return f"{self.patch.name}({','.join([*details, self._source_digest])})"

    @functools.cached_property
    def _source_digest(self) -> str:
        from compat._engine.source_digest import source_digest  # paid for by the first compilation

        fields = [getattr(edit, field.name) for edit in self._edits for field in dataclasses.fields(edit)]
        fields += [self.patch.probe.run, self.patch.options, self.patch.on_apply, self.patch.on_revert]
        return source_digest(filter(callable, fields))


def has_compiled_functions() -> bool:
    tracker = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    return any(code() is not None for code in getattr(tracker, "seen", ()))
