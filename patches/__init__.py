"""One folder per area, and in it one module per patch, each with a `PATCH`.

A module whose name starts with `_` is a helper. It lies beside its patch, or here if several areas share it.
"""

import importlib
import pkgutil

from compat._engine.registry import register

AREAS = ("checkpointing", "compiler", "data_parallel", "dtensor", "old_behaviour", "old_names", "optimizers")


def register_all() -> None:
    areas = [importlib.import_module(f"{__name__}.{area}") for area in AREAS]
    homes = {module.name: area.__name__ for area in areas for module in pkgutil.iter_modules(area.__path__)}
    # By name, which is the order of `status` and of several wrappers on one target.
    for name in sorted(homes):
        if not name.startswith("_"):
            register(importlib.import_module(f"{homes[name]}.{name}").PATCH)
