"""A digest of the code behind a patch: its modules, and all that they import from the same project."""

import ast
import functools
import hashlib
import importlib.util
import marshal
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


def _find(name: str) -> ModuleSpec | None:
    """Without importing anything."""
    if name in sys.modules:
        attributes = getattr(sys.modules[name], "__dict__", {})  # None blocks an import
        script = attributes.get("__file__") and importlib.util.spec_from_file_location(
            name, attributes["__file__"]
        )
        return attributes.get("__spec__") or script or None
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    package = _find(parent)
    # Python's own search fails at a namespace package whose parent has not been imported.
    finders = map(pkgutil.get_importer, package.submodule_search_locations or [] if package else [])
    specs = [spec for finder in finders if finder and (spec := finder.find_spec(name))]
    return next((spec for spec in specs if spec.loader), specs[0] if specs else None)


@functools.cache
def _read(name: str) -> tuple[str, tuple[str, ...]]:
    """A module's source, and the names that it may import anywhere in it. Both are empty with no source."""
    spec: Any = _find(name)
    try:
        source = spec.loader.get_source(spec.name) or ""
        return source, tuple(_imports(ast.parse(source), spec.parent))
    except (AttributeError, ImportError, SyntaxError):
        return "", ()


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)


@functools.cache
def _is_users(package: str) -> bool:
    """Whether it is neither installed nor Python's own. Torch's caches already follow torch's source."""
    spec = None if package == "torch" or package in sys.stdlib_module_names else _find(package)
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    return any(place and {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts) for place in places)


def source_digest(functions: Iterable[Callable[..., Any]]) -> str:
    digest, roots = hashlib.sha256(), set[str]()
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        module = getattr(function, "__module__", None)
        if module and _read(module)[0]:
            roots.add(module)
        elif code := getattr(function, "__code__", None):  # as in a notebook
            digest.update(marshal.dumps(code, 2))  # later formats depend on reference counts
    packages = {"compat", *(name.partition(".")[0] for name in roots)} - {"torch"}
    found, pending = set[str](), list(roots)
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name not in found and (package in packages or _is_users(package)):
            found.add(name)
            pending += _read(name)[1]
    for source in sorted(_read(name)[0] for name in found):
        digest.update(hashlib.sha256(source.encode()).digest() if source else b"")
    return digest.hexdigest()[:16]
