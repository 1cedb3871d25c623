"""Read the names and signatures of the installed torch, by importing all of it.

A static reader such as griffe would miss what torch binds at run time: the C functions, the config modules,
the re-exports made in loops and the names behind a module's `__getattr__`.
"""

import ast
import contextlib
import dis
import enum
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils._config_module import ConfigModule

from compat._check import entries
from compat._check.declared import declared_names
from compat._check.entries import Namespace, Release

# Importing these runs a program or changes torch's settings, so only their source is read.
_NOT_IMPORTED = re.compile(
    r"torch\.testing\._internal\.|.*\.(__main__|examples?|benchmarks|_vendor|vendored_templates)(\.|$)"
)


def read_installed_torch() -> Release:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _Reader().read()


def _source_files() -> Iterator[tuple[str, Path]]:
    root = Path(torch.__file__).parent
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root.parent).with_suffix("").parts
        if all(part.isidentifier() for part in parts):
            yield ".".join(parts).removesuffix(".__init__"), path


def _is_torchs(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "torch"


def _words(parameters: list[Parameter]) -> Iterator[str]:
    has_star = False
    for parameter in parameters:
        if parameter.kind is Parameter.KEYWORD_ONLY and not has_star:
            yield "*"
        has_star = parameter.kind >= Parameter.VAR_POSITIONAL
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(parameter.kind.name, "")
        yield stars + parameter.name + "=" * (parameter.default is not Parameter.empty)


def _parameters(function: Any, skip_first: bool) -> str:
    """As `entries` describes them: `a,b=,*args,c,**kwargs`."""
    mark = ""
    while isinstance(function, FunctionType):
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        if hasattr(function, "__wrapped__") and any(p.kind is Parameter.VAR_KEYWORD for p in parameters):
            function, mark = function.__wrapped__, entries.DECORATED
            continue
        if skip_first and parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL:
            del parameters[0]
        return mark + ",".join(_words(parameters))
    return entries.UNKNOWN


def _only_says_it_was_removed(function: FunctionType) -> bool:
    code = function.__code__
    return (
        "RuntimeError" in code.co_names
        and any(isinstance(text, str) and "removed" in text for text in code.co_consts)
        and not any(step.opname.startswith("RETURN") for step in dis.get_instructions(code))
    )


def _operators() -> dict[str, set[str]]:
    """Each ATen operator, with the names of its arguments."""
    operators: dict[str, set[str]] = {}
    for schema in torch._C._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        if space == "aten":
            operators.setdefault(name, set()).update(argument.name for argument in schema.arguments)
    return operators


def _constructor(cls: Any) -> str:
    if inspect.getattr_static(type(cls), "__call__") is not vars(type)["__call__"]:
        return entries.UNKNOWN
    if cls.__init__ is not object.__init__:
        return _parameters(cls.__init__, skip_first=True)
    return "" if cls.__new__ is object.__new__ else _parameters(cls.__new__, skip_first=True)


class _Reader:
    def __init__(self) -> None:
        self.release: Release = {}
        self.names: dict[int, str] = {}
        self.unread: list[Any] = []
        self.kept: list[Any] = []  # so that no id is used twice
        self.words: set[str] = set()  # what to ask a module's `__getattr__` for
        self.operators: dict[str, set[str]] = {}

    def read(self) -> Release:
        files = dict(_source_files())
        for name in files:
            if not _NOT_IMPORTED.match(name):
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:
                    print(f"{name} is read from its source: {error!r:.100}", file=sys.stderr)
        loaded = {n: m for n, m in sorted(sys.modules.items()) if _is_torchs(n) and isinstance(m, ModuleType)}
        self.words = {word for module in loaded.values() for word in vars(module)}
        self.operators = _operators()
        declared = {}
        for name, path in files.items():
            source = path.read_bytes()
            with contextlib.suppress(SyntaxError):  # a template, or code for a newer Python
                declared[name] = declared_names(ast.parse(source), only_conditional=name in loaded)
            if b"__getattr__(name" in source:
                self.words.update(re.findall(r"""["'](\w+)["']""", source.decode()))

        importable = {name: self.describe(module) for name, module in loaded.items()}
        while self.unread:
            value = self.unread.pop()
            members = self.class_members(value) if isinstance(value, type) else self.module_members(value)
            self.release[self.names[id(value)]] = members
        for name in files:
            for package in (name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)):
                importable.setdefault(package, f"{entries.MODULE} {package}")  # some have no __init__.py
            members = self.release.setdefault(importable[name].split()[1], {})
            for member in declared.get(name, [entries.OPEN]):
                members.setdefault(member, "")
        self.release["torch.ops"] = {entries.OPEN: "", "aten": f"{entries.MODULE} torch.ops.aten"}
        self.release["torch.ops.aten"] = dict.fromkeys(self.operators, "")
        return self.release | {entries.IMPORTABLE: importable}

    def namespace_of(self, value: Any) -> str:
        if id(value) not in self.names:
            name = f"{value.__module__}.{value.__qualname__}#" if isinstance(value, type) else value.__name__
            name = name.replace(" ", "")
            while name in self.release:
                name += "'"
            self.names[id(value)], self.release[name] = name, {}
            self.unread.append(value)
            self.kept.append(value)
        return self.names[id(value)]

    def describe(self, value: Any) -> str:
        kind = type(value)  # isinstance would trust a proxy's __class__
        if issubclass(kind, ModuleType) and _is_torchs(vars(value).get("__name__")):
            return f"{entries.MODULE} {self.namespace_of(value)}"
        if issubclass(kind, type) and _is_torchs(value.__module__):
            return f"{entries.CLASS} {self.namespace_of(value)}"
        function = value.__func__ if kind in (staticmethod, classmethod, MethodType) else value
        if type(function) is FunctionType and _is_torchs(function.__module__):
            parameters = _parameters(function, skip_first=kind in (classmethod, MethodType))
            if _only_says_it_was_removed(function):
                parameters = entries.REMOVED
            return f"{entries.FUNCTION} {function.__module__} {parameters}"
        if kind is BuiltinFunctionType and _is_torchs(value.__module__) and value.__name__ in self.operators:
            return f"{entries.OPERATOR} {','.join(sorted(self.operators[value.__name__]))}"
        return ""

    def class_members(self, cls: Any) -> Namespace:
        members = {name: self.describe(value) for name, value in vars(cls).items() if isinstance(name, str)}
        members |= dict.fromkeys(getattr(cls, "__members__", ()) if issubclass(cls, enum.Enum) else (), "")
        bases = dict.fromkeys([*cls.__mro__[1:], *type(cls).__mro__])
        members[entries.BASES] = " ".join(self.namespace_of(base) for base in bases)
        members[entries.CALL] = _constructor(cls)
        if hasattr(type(cls), "__getattr__") and not issubclass(cls, enum.Enum):
            members[entries.OPEN] = ""
        return members

    def module_members(self, module: Any) -> Namespace:
        if isinstance(module, ConfigModule):
            self.add_config_groups(module)
            return self.release[self.names[id(module)]]
        names = {*vars(module), *dir(type(module))} - {*dir(ModuleType)}
        if "__getattr__" in names:
            if _has(module, "a_name_that_no_module_has"):
                return {entries.OPEN: ""}
            # The modules of torch.backends stand in front of another, which is not in sys.modules.
            behind = [held for held in vars(module).values() if type(held) is ModuleType]
            names = names.union(self.words, *map(vars, behind))
        members = {name: self.describe(getattr(module, name)) for name in sorted(names) if _has(module, name)}
        # A property of torch.backends may raise on this machine.
        return dict.fromkeys(set(vars(type(module))) & names, "") | members

    def add_config_groups(self, module: Any) -> None:
        root = self.names[id(module)]
        self.release[root] = dict.fromkeys(dir(type(module)) + list(vars(module)), "")
        for key in module._config:
            namespace = root
            *groups, name = key.split(".")
            for group in groups:
                self.release[namespace][group] = f"{entries.MODULE} {namespace}.{group}"
                namespace = f"{namespace}.{group}"
                self.release.setdefault(namespace, {})
            self.release[namespace] |= {name: "", entries.FROZEN: ""}


def _has(module: ModuleType, name: str) -> bool:
    try:
        getattr(module, name)
    except Exception:
        return False
    return True
