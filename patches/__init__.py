"""One module per patch, each with a `PATCH`. A name that starts with `_` is shared by patches or probes."""

import importlib
import pkgutil

from compat._engine.registry import register


def register_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            register(importlib.import_module(f"{__name__}.{module.name}").PATCH)
