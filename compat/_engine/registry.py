"""Which patches exist, which are selected, and which are on."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from compat._engine import outcomes, own_frames, versions
from compat._engine.activation import Activation, has_compiled_functions, log
from compat._engine.cache_key import CacheKeyTag
from compat._engine.declaration import Patch, edits_here, parse_options
from compat._engine.edits import make_edits, undo_edits
from compat._engine.errors import PatchError
from compat._engine.report import PatchStatus, Report, State

DISABLE_VARIABLE = "TORCH_COMPAT_DISABLE"

patches: dict[str, Patch] = {}
_active: dict[str, Activation] = {}
_skipped_by_caller: set[str] = set()
_watched: set[str] = set()
_loaded: set[str] = set()
_warned: set[str] = set()
_written_for: str | None = None
# Import hooks take this lock while they hold a module's, so nothing may wait for an import under it.
_lock = threading.RLock()


def register(patch: Patch) -> Patch:
    """Add a patch to those that `apply_all`, `status` and `doctor` know."""
    if not isinstance(patch, Patch):
        raise TypeError(f"register takes a compat.Patch, not {patch!r}")
    with _lock:
        if patches.setdefault(patch.name, patch) != patch:
            raise ValueError(f"another patch is already registered as {patch.name!r}")
    return patch


def lookup(name: str) -> Patch:
    if name not in patches:
        raise ValueError(f"there is no patch {name!r}; the patches: {', '.join(patches)}")
    return patches[name]


def apply_all(skip: Iterable[str] = (), strict: bool = False, written_for: str | None = None) -> Report:
    """Apply every patch whose range holds this torch, apart from `skip`. What is on stays as it is.

    A patch waits for its torch modules to be imported. `strict` imports them now, and raises `PatchError`
    if a selected patch is then not in force. `written_for` also keeps the behaviour of that release, wherever
    a later one changed it on purpose.
    """
    global _written_for
    skipped = {lookup(name).name for name in ([skip] if isinstance(skip, str) else skip)}
    release = None if written_for is None else versions.parse_written_for(written_for)
    with _lock:
        if release and _written_for not in (None, release):
            raise ValueError(f"written_for is {release} here, but an earlier call gave {_written_for}")
        _written_for = release or _written_for
    if release and not versions.is_tested(release):
        _warn_once(f"written_for is {release}, which is after every tested release, so it keeps nothing")
    wanted = [
        (patch, parse_options(patch, {}))
        for patch in list(patches.values())
        if patch.name not in skipped and is_for(patch, release)
    ]
    _switch_on(wanted, replace=False, strict=strict)
    with _lock:
        _skipped_by_caller.update(skipped)
    return status()


def apply(name: str, /, *, strict: bool = False, **options: Any) -> PatchStatus:
    """Apply one patch. Its options replace those of an earlier call."""
    patch = lookup(name)
    _switch_on([(patch, parse_options(patch, options))], replace=True, strict=strict)
    return status()[name]


def revert(name: str) -> None:
    """Put back the objects that torch had before the patch."""
    lookup(name)
    with _lock:
        _skipped_by_caller.discard(name)
        if activation := _active.pop(name, None):
            activation.undo()
        if not any(other.patch.changes_compiled_code for other in activations()):
            _cache_key_tag.detach()
        if not _active:
            own_frames.stop_skipping()


def revert_all() -> None:
    global _written_for
    with _lock:
        _written_for = None
        for name in reversed(patches):
            revert(name)
        outcomes.forget()


@contextlib.contextmanager
def applied(name: str, /, *, strict: bool = False, **options: Any) -> Iterator[PatchStatus]:
    """Apply a patch for a block, for the whole process, and then restore what was there before."""
    patch = lookup(name)
    parse_options(patch, options)
    before, was_skipped = _active.get(name), name in _skipped_by_caller
    try:
        yield apply(name, strict=strict, **options)
    finally:
        if before is not None:
            _switch_on([(patch, before.options)], replace=True, strict=False)
        else:
            revert(name)
        if was_skipped:
            _skipped_by_caller.add(name)


@contextlib.contextmanager
def edits_in_force(name: str, options: Any = None) -> Iterator[None]:
    """For a block of our own that needs a patch's edits, whether or not the user has applied it."""
    edits = edits_here(lookup(name))
    for edit in edits:
        importlib.import_module(edit.module)  # an applied patch waits for it
    made = [] if status()[name].state is State.APPLIED else make_edits(edits, options)
    try:
        yield
    finally:
        undo_edits(made)


def status(torch_version: str | None = None, written_for: str | None = None) -> Report:
    """The state of each patch, or what would be selected on another torch release, or with `written_for`."""
    release = _written_for if written_for is None else versions.parse_written_for(written_for)
    version = versions.installed_torch() if torch_version is None else torch_version
    entries = []
    with _lock:
        for name, patch in patches.items():
            activation = _active.get(name) if torch_version is None else None
            state, reason = activation.state() if activation else _state_when_off(patch, version)
            if not activation and patch.change and is_in_range(patch, version) and not is_for(patch, release):
                state, reason = (
                    State.SKIPPED,
                    f"only with written_for before {patch.change.release}: {patch.summary}",
                )
            options = activation.option_values() if activation else {}
            mattered = outcomes.what_mattered(name) if torch_version is None else ""
            entries.append(
                PatchStatus(
                    name,
                    state,
                    reason,
                    patch.summary,
                    patch.range,
                    patch.upstream,
                    options,
                    mattered,
                    patch.change.release if patch.change else "",
                )
            )
    return Report(version, entries, release)


def activations() -> list[Activation]:
    """The patches that are on or pending. It takes no lock, as torch may call it from any thread."""
    return [activation for _, activation in sorted(_active.copy().items()) if not activation.failure]


def is_in_range(patch: Patch, version: str) -> bool:
    return versions.is_in_range(patch.range, version)


def is_for(patch: Patch, written_for: str | None) -> bool:
    """A fix is for all code. An old behaviour is for code that was written before it changed."""
    if patch.change is None:
        return True
    return written_for is not None and versions.minor_of(written_for) < versions.minor_of(
        patch.change.release
    )


def _state_when_off(patch: Patch, version: str) -> tuple[State, str]:
    if not versions.is_supported(version):
        return State.SKIPPED, "this torch is not supported"
    if not is_in_range(patch, version):
        return State.SKIPPED, f"only for torch {patch.range}"
    if not patch.edits:
        return State.SKIPPED, f"this torch has the fault, and there is no safe patch. {patch.workaround}"
    if _disabled_by_environment() & {patch.name, "all"}:
        return State.DISABLED, f"by {DISABLE_VARIABLE}"
    if patch.name in _skipped_by_caller:
        return State.DISABLED, "by skip="
    return State.AVAILABLE, patch.summary


def _disabled_by_environment() -> set[str]:
    names = set(os.environ.get(DISABLE_VARIABLE, "").lower().replace(",", " ").split())
    # Not an error: one job-wide value may name a patch that only some of its programs register.
    if unknown := sorted(names - {"all", *patches}):
        _warn_once(
            f"{DISABLE_VARIABLE} names no patch {', '.join(unknown)}; valid: all, {', '.join(patches)}"
        )
    return names


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("compat: %s", message)


def _switch_on(wanted: list[tuple[Patch, Any]], *, replace: bool, strict: bool) -> None:
    version = versions.installed_torch()
    if not versions.is_supported(version):
        if strict:
            raise PatchError(versions.caveat(version))
        _warn_once(f"{versions.caveat(version)}. No patch was applied")
        return
    importlib.import_module("torch.compiler.config")
    for patch, _ in wanted:
        if patch.name in _skipped_by_caller or _state_when_off(patch, version)[0] is State.AVAILABLE:
            _watch([own_frames.MODULE, *(edit.module for edit in edits_here(patch))])
    with _lock:
        changed = [patch for patch, options in wanted if _activate(patch, options, replace, version)]
        current = [_active[patch.name] for patch, _ in wanted if patch.name in _active]
    if (
        late := [patch.name for patch in changed if patch.changes_compiled_code]
    ) and has_compiled_functions():
        log.warning(
            "compat: functions that are already compiled do not see the change to %s. "
            "Call torch.compiler.reset(), or apply patches before the first compiled call",
            ", ".join(late),
        )
    for activation in current:
        if strict:
            activation.import_modules()
        if (state := activation.state())[0] is State.DISPLACED:
            _warn_once(f"{activation.patch.name} is not in force: {state[1]}")
    if strict and (bad := [a for a in current if a.state()[0] is not State.APPLIED]):
        raise PatchError("\n".join(f"{a.patch.name} is not in force: {a.state()[1]}" for a in bad))


def _activate(patch: Patch, options: Any, replace: bool, version: str) -> bool:
    """Returns whether anything changed."""
    _skipped_by_caller.discard(patch.name)
    before = _active.get(patch.name)
    if before and (not replace or before.options == options):
        return False
    if _state_when_off(patch, version)[0] is not State.AVAILABLE:
        return False
    revert(patch.name)
    activation = _active[patch.name] = Activation(patch, options)
    try:
        if patch.changes_compiled_code:
            _cache_key_tag.attach()
    except PatchError as error:
        activation.fail(str(error))
    activation.advance(_loaded)
    _skip_own_frames()
    return not activation.failure


def _watch(modules: Iterable[str]) -> None:
    import wrapt  # here, so that `import compat` alone does not pay for it

    for name in modules:
        # Under the module's import lock, no other thread is halfway through importing it.
        with importlib._bootstrap._ModuleLockManager(name):  # type: ignore[attr-defined]
            if name not in _watched:
                _watched.add(name)
                wrapt.register_post_import_hook(functools.partial(_on_import, name), name)


def _on_import(name: str, module: ModuleType) -> None:
    with _lock:
        _loaded.add(name)
        for activation in list(_active.values()):
            activation.advance(_loaded)
        _skip_own_frames()


def _skip_own_frames() -> None:
    if _active and own_frames.MODULE in _loaded:
        try:
            own_frames.skip()
        except Exception as error:  # this runs inside other people's imports
            _warn_once(f"torch.compile may take the patches for code of yours: {error}")


def _fingerprints_for_cache() -> list[str]:
    return [a.fingerprint() for a in activations() if a.patch.changes_compiled_code]


_cache_key_tag = CacheKeyTag(_fingerprints_for_cache)
