"""Edits that make a missing path lead to an object that lives elsewhere.

Nothing is imported until the path is used. The modules along it get a `__getattr__`, which Python asks only
for names that they lack, and the last finder of the import system supplies the modules that torch lacks.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from compat._engine.declaration import Alias
from compat._engine.targets import MISSING

_aliases: dict[str, Alias] = {}
_watched: set[str] = set()
# For each module that has our `__getattr__`: that function, and the one that it had before.
_extended: dict[ModuleType, tuple[Callable[[str], Any], Any]] = {}
_supplied: set[str] = set()


def _leads_to_an_alias(module: str) -> bool:
    return any(path.startswith(f"{module}.") for path in list(_aliases))


def _is_supplied(module: str) -> bool:
    return _aliases[module].is_module if module in _aliases else _leads_to_an_alias(module)


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_supplied(name):
            return None
        return ModuleSpec(name, self, is_package=name not in _aliases)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _supplied.add(module.__name__)
        if alias := _aliases.get(module.__name__):
            # The module itself, so that an assignment through the old path reaches torch.
            sys.modules[module.__name__] = importlib.import_module(alias.home)
        else:
            _extend(module)


_importer = _Importer()


def _extend(module: ModuleType) -> None:
    if module in _extended or not _leads_to_an_alias(module.__name__):
        return
    before = vars(module).get("__getattr__", MISSING)

    def find(name: str) -> Any:
        path = f"{module.__name__}.{name}"
        try:
            if (alias := _aliases.get(path)) and not alias.is_module:
                home, _, attribute = alias.home.partition(":")
                return getattr(importlib.import_module(home), attribute)
            # A submodule that torch has becomes an attribute when it is imported, and no sooner.
            if _is_supplied(path) and _torch_lacks(module, path):
                return importlib.import_module(path)
        except ImportError as error:  # `hasattr` must not raise on a torch that has moved it again
            raise AttributeError(f"{path} is not where compat expects it: {error}") from error
        if before is not MISSING:
            return before(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}", name=name, obj=module)

    _extended[module] = find, before
    vars(module)["__getattr__"] = find


def _torch_lacks(parent: ModuleType, module: str) -> bool:
    folders = vars(parent).get("__path__")
    return folders is not None and not PathFinder.find_spec(module, folders)


def _tidy_up() -> None:
    for name in [name for name in _supplied if not _is_supplied(name)]:
        _supplied.remove(name)
        sys.modules.pop(name, None)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
    for module in [module for module in _extended if not _leads_to_an_alias(module.__name__)]:
        ours, before = _extended.pop(module)
        if vars(module).get("__getattr__") is ours:
            del vars(module)["__getattr__"]
            vars(module).update({} if before is MISSING else {"__getattr__": before})
    if not _aliases and _importer in sys.meta_path:
        sys.meta_path.remove(_importer)


class Aliased:
    def __init__(self, alias: Alias) -> None:
        import wrapt

        self.path = alias.path
        _aliases[self.path] = alias
        if _importer not in sys.meta_path:
            sys.meta_path.append(_importer)
        owner = self.path.rpartition(".")[0]
        if owner in sys.modules:
            _extend(sys.modules[owner])
        elif owner not in _watched:
            _watched.add(owner)
            wrapt.register_post_import_hook(_on_import, owner)

    def in_force(self) -> bool:
        return _importer in sys.meta_path

    def undo(self) -> None:
        del _aliases[self.path]
        _tidy_up()


def _on_import(module: ModuleType) -> None:
    _watched.discard(module.__name__)
    _extend(module)
