"""Recognise code that asks what this torch has, and so may be kept from running where it would break."""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from compat._check.uses import FileFacts, Guard
from compat._engine import versions

CERTAIN, NONE = Guard(is_certain=True), Guard()

_ASKS_OF_THE_RELEASE = re.compile(
    r"(?<![a-z])(?i:version)|(?<=[a-z])Version|VERSION|^TYPE_CHECKING$|^torch_matches$"
    r"|(?i:(torch|(?<![a-z])pt)(_?\d|\w*?_(\d|(ge|gt|le|lt|eq|ver)(?![a-z])|greater|less|at_?least|major|minor|after|before)))"
)
_ASKS_FOR_A_PACKAGE = re.compile(r"(?i)available|installed|^_?(has|have|with)_")
_ABOUT_TORCH = re.compile(
    r"(?i:torch(?![a-uw-z]|vision)|(?<![a-z])pt(?![a-z]))|Torch[A-Z]|__version__|TYPE_CHECKING"
    r"|\b(hasattr|getattr|dir|vars|signature|getfullargspec)\("
)
_TORCH_REQUIREMENT = re.compile(r"torch *($|[<>=~!])")
_LEAVES = ast.Name | ast.Constant
_RELEASE_NUMBER = re.compile(r"(\d+)\.(\d+)")
# What a missing name or a refused argument raises, and their bases.
_BREAKS = {"ImportError", "ModuleNotFoundError", "AttributeError", "TypeError", "Exception", "BaseException"}


def last_name(node: ast.AST | None) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


@functools.cache
def asks_of_the_release(name: str) -> bool:
    return bool(_ASKS_OF_THE_RELEASE.search(name))


def _names_torch_as_a_requirement(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and bool(_TORCH_REQUIREMENT.match(str(node.value)))


def parts_of(test: ast.AST) -> list[ast.AST]:
    """As `ast.walk`, with a shortcut for the commonest nodes: this runs for nearly every assignment."""
    parts = [test]
    for node in parts:
        if isinstance(node, ast.Attribute):
            parts.append(node.value)
        elif isinstance(node, ast.Call):
            parts += [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
        elif not isinstance(node, _LEAVES):
            parts += ast.iter_child_nodes(node)
    return parts


def guard_of(test: ast.AST, is_imported: Callable[[ast.AST], bool]) -> Guard:
    names = set()
    for node in parts_of(test):
        if name := last_name(node):
            if asks_of_the_release(name):
                return CERTAIN
            names.add(name)
        elif isinstance(node, ast.Call) and node.args:
            asker = last_name(node.func)
            has_default = asker == "getattr" and len(node.args) == 3
            asks = has_default or asker in ("hasattr", "dir", "vars", "signature", "getfullargspec")
            if asks and is_imported(node.args[0]):
                return CERTAIN
            if asker in ("find_spec", "importorskip") and "torch." in ast.unparse(node.args[0]):
                return CERTAIN
            if _names_torch_as_a_requirement(node.args[0]) and _RELEASE_NUMBER.search(ast.unparse(test)):
                return CERTAIN
    return Guard(names=frozenset(names))


def guard_of_flag(value: ast.AST, is_imported: Callable[[ast.AST], bool]) -> Guard:
    """A flag travels far, so one that is made of another package's version must not count."""
    guard = guard_of(value, is_imported)
    if guard.is_certain and not _ABOUT_TORCH.search(ast.unparse(value)):
        return Guard(names=frozenset(map(last_name, parts_of(value))) - {""})
    return guard


def only_rules_out_older_releases(test: ast.AST) -> bool:
    """Such as `assert version >= "1.12"`: all tested releases get past it, so it guards nothing after it."""
    texts = [node.value for node in ast.walk(test) if isinstance(node, ast.Constant)]
    numbers = [_RELEASE_NUMBER.match(text) for text in texts if isinstance(text, str)]
    minors = [(int(number[1]), int(number[2])) for number in numbers if number]
    pairs = [node.elts[:2] for node in ast.walk(test) if isinstance(node, ast.Tuple)]
    values = [[part.value for part in pair if isinstance(part, ast.Constant)] for pair in pairs]
    minors += [(pair[0], pair[1]) for pair in values if [type(value) for value in pair] == [int, int]]  # type: ignore[misc]
    return bool(minors) and max(minors) < versions.minor_of(versions.TESTED_RELEASES[0])


def asks_for_another_package(guard: Guard) -> bool:
    """That guards nothing of torch's own, but the package may add names to torch."""
    return any(map(_ASKS_FOR_A_PACKAGE.search, guard.names))


def only_imports_other_packages(block: list[ast.stmt]) -> bool:
    """Such as `import apex` and `HAS_APEX = True`: whether that fails says nothing of torch."""
    imports = [
        s for s in block if isinstance(s, ast.Import) or (isinstance(s, ast.ImportFrom) and not s.level)
    ]
    flags = [s for s in block if isinstance(s, ast.Assign) and isinstance(s.value, ast.Constant)]
    return len(imports + flags) == len(block) and not any("torch" in ast.unparse(s) for s in imports)


def catches_a_break(exceptions: Iterable[ast.expr | None]) -> bool:
    return any(e is None or any(last_name(node) in _BREAKS for node in ast.walk(e)) for e in exceptions)


def leaves(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return last_name(last.value.func) in ("exit", "skip", "skipTest")
    return isinstance(last, ast.Return | ast.Raise | ast.Continue | ast.Break)


def certain_flags(files: Mapping[Path, FileFacts]) -> dict[Path, set[str]]:
    """For each file, the names that stand for a question about torch, directly or through other files."""
    certain: dict[Path, set[str]] = {key: set() for key in files}
    exported: set[str] = set()
    while True:
        before = sum(map(len, certain.values()))
        for key, facts in files.items():
            own = certain[key]
            own.update(local for local, original in facts.imported.items() if original in exported)
            own.update(name for name, guard in facts.flags.items() if guard.is_certain or guard.names & own)
            exported |= own & facts.exported
        if sum(map(len, certain.values())) == before:
            return certain
