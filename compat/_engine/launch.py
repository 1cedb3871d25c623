"""Run a script with the patches on, in it and in the workers that it spawns."""

import importlib
import multiprocessing.spawn  # noqa: F401  (the target of the edit below)
import os
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compat._engine import registry
from compat._engine.activation import log
from compat._engine.declaration import Wrap
from compat._engine.edits import make_edit


class _SamePatches:
    """Unpickled in a new worker, before it imports the script, this applies the parent's patches."""

    def __init__(self, imports: list[str]) -> None:
        self.imports = imports

    def __reduce__(self) -> Any:
        options = {activation.patch.name: activation.option_values() for activation in registry.activations()}
        return _set_up_worker, (self.imports, options, sys.path)


def _set_up_worker(imports: list[str], options: dict[str, dict[str, Any]], path: list[str]) -> None:
    def apply_registered() -> None:
        for name in [name for name in options if name in registry.patches]:
            registry.apply(name, **options.pop(name))

    def after_importing_the_script(original: Callable[[Any], None], data: Any) -> None:
        original(data)
        apply_registered()
        if options:
            log.warning("compat: this worker lacks %s: register patches at import", ", ".join(options))

    sys.path[:] = path
    for module in imports:
        importlib.import_module(module)
    apply_registered()
    make_edit(Wrap("multiprocessing.spawn:prepare", after_importing_the_script))
    _pass_patches_to_workers(imports)


def _pass_patches_to_workers(imports: list[str]) -> None:
    def add_patches(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        return {**original(name), "compat": _SamePatches(imports)}

    make_edit(Wrap("multiprocessing.spawn:get_preparation_data", add_patches))


def run(target: str, arguments: list[str], *, as_module: bool, imports: list[str]) -> None:
    """As `python SCRIPT ARGS` or `python -m MODULE ARGS` would."""
    _pass_patches_to_workers(imports)
    sys.argv[:] = [target, *arguments]
    # For good, which runpy.run_path would not do: exit handlers may pickle the script's classes.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if as_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    else:
        main.__file__ = os.path.abspath(target)
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        exec(compile(Path(target).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
