"""Run a script with the patches on, in it and in the workers that it spawns."""

import importlib
import multiprocessing.spawn  # noqa: F401  (the target of the edit below)
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

from compat._engine import registry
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
    sys.path[:] = path
    for name, values in options.items():
        if name not in registry.patches:  # a downstream patch
            for module in imports:
                importlib.import_module(module)
        if name in registry.patches:  # else the script registers it, and does so again in the worker
            registry.apply(name, **values)
    _pass_patches_to_workers(imports)


def _pass_patches_to_workers(imports: list[str]) -> None:
    def add_patches(original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        return {**original(name), "compat": _SamePatches(imports)}

    make_edit(Wrap("multiprocessing.spawn:get_preparation_data", add_patches))


def run(target: str, arguments: list[str], *, as_module: bool, imports: list[str]) -> None:
    """As `python SCRIPT ARGS` or `python -m MODULE ARGS` would."""
    _pass_patches_to_workers(imports)
    sys.argv[:] = [target, *arguments]
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")
