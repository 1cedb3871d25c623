"""Edit a function's syntax tree and swap its code, which reaches everyone who imported it by name."""

import __future__

import ast
import contextlib
import inspect
import itertools
import linecache
import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, cast

from compat._engine.errors import Mismatch
from compat._engine.targets import Slot

Rewrite = Callable[[ast.FunctionDef, str], None]

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_serial = itertools.count(1)


def is_spliced(code: CodeType) -> bool:
    return "<compat " in code.co_filename


def _lines_from(code: CodeType) -> list[str]:
    try:
        lines, start = inspect.findsource(code)
    except OSError:
        raise Mismatch("a function with source", f"one made in {code.co_filename}") from None
    return lines[start:]


def _first_statement(lines: list[str]) -> ast.stmt | None:
    """`inspect.getsource` would find its end with a tokenizer in Python, which slows our start."""
    margin = lines[0].removesuffix(lines[0].lstrip())
    # Dedenting a method's text would alter its multi-line strings.
    opening = "if 1:\n" if margin else ""
    goes_on = re.compile(rf"{margin}[ \t]|\s*(#|$)")
    ends = (place for place, line in enumerate(lines) if place and not goes_on.match(line))
    for end in itertools.chain(ends, [len(lines)]):
        # A line at the margin may follow a decorator, or lie in a string or in brackets.
        with contextlib.suppress(SyntaxError):
            parsed: Any = ast.parse(opening + "".join(lines[:end]))
            return cast(ast.stmt, parsed.body[0].body[0] if margin else parsed.body[0])
    return None


def _parse(lines: list[str], name: str) -> ast.FunctionDef:
    tree = _first_statement(lines)
    if not isinstance(tree, ast.FunctionDef) or tree.name != name:
        raise Mismatch(f"the source of def {name}", repr(lines[0].rstrip()))
    return tree


def _give_a_line(statement: Any) -> None:
    """`ast.unparse` needs one on each statement. `fix_missing_locations` would visit each expression too."""
    statement.lineno = 1
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for inner in getattr(statement, block, ()):
            _give_a_line(inner)


def _compile(tree: ast.FunctionDef, function: FunctionType, stock: CodeType) -> CodeType:
    # The function keeps its `__doc__`, and printing a long docstring would slow our start.
    for node in (tree, tree.body[0]):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node, clean=False):
            node.body[0] = ast.Pass()
    # Enclosing scopes give the new code the same free variables and private names as the old.
    scoped: Any = tree
    *outer, _ = function.__qualname__.split(".")
    if classes := [
        name for name, after in itertools.pairwise([*outer, ""]) if "<locals>" not in (name, after)
    ]:
        scoped = ast.parse(f"class {classes[-1]}: pass").body[0]
        scoped.body = [tree]
    if free := [name for name in stock.co_freevars if name != "__class__"]:
        closure: Any = ast.parse(f"def _closure({', '.join(free)}): pass").body[0]
        closure.body, scoped = [scoped], closure
    scopes = ["_closure"] * bool(free) + classes[-1:]
    # The function keeps its first line, by which Dynamo orders its guards. Each scope takes two lines.
    padding = "\n" * (stock.co_firstlineno - 1 - 2 * len(scopes))
    _give_a_line(scoped)
    source = padding + ast.unparse(scoped) + "\n"
    # The stock path stays in front, since Dynamo decides by prefix which files it traces.
    filename = f"{stock.co_filename}<compat {next(_serial)}>"
    flags = stock.co_flags & __future__.annotations.compiler_flag
    code = compile(source, filename, "exec", flags, dont_inherit=True)
    for name in [*scopes, tree.name]:
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    if code.co_freevars != stock.co_freevars:
        raise Mismatch(f"new code that closes over {stock.co_freevars}", str(code.co_freevars))
    if (code.co_flags ^ stock.co_flags) & _SUSPENDS:
        raise Mismatch("a plain function", "a generator")
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return code


class _SplicedFunction:
    """Each change replays all splices on the stock tree, so that they can leave in any order."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self.lines = function, _lines_from(function.__code__)
        self.stock = self.code = function.__code__
        self.splices: list[Spliced] = []

    def is_intact(self) -> bool:
        return self.function.__code__ is self.code

    def rebuild(self, splices: "list[Spliced]") -> None:
        tree = _parse(self.lines, self.stock.co_name)  # many times faster than copying a tree
        for splice in splices:
            splice.rewrite(tree, splice.hook_name)
        self.code = _compile(tree, self.function, self.stock) if splices else self.stock
        self.function.__code__, self.splices = self.code, splices


_spliced_functions: dict[FunctionType, _SplicedFunction] = {}


class Spliced:
    def __init__(self, slot: Slot, rewrite: Rewrite, hook: Callable[..., Any] | None) -> None:
        function = inspect.unwrap(slot.function())
        if not isinstance(function, FunctionType):
            raise Mismatch("a Python function", repr(function))
        shared = _spliced_functions.get(function)
        if shared is None or not shared.is_intact():
            shared = _spliced_functions[function] = _SplicedFunction(function)
        self.slot, self.rewrite, self.shared = slot, rewrite, shared
        self.hook_name = f"_compat_hook_{next(_serial)}"
        function.__globals__[self.hook_name] = hook
        try:
            shared.rebuild([*shared.splices, self])
        except BaseException:
            del function.__globals__[self.hook_name]
            raise

    def in_force(self) -> bool:
        return self.shared.is_intact() and any(layer is self.shared.function for layer in self.slot.layers())

    def undo(self) -> None:
        # Whoever displaced us may have copied our source, and then still needs the hook's name.
        displaced = not self.in_force()
        if self.shared.is_intact():
            self.shared.rebuild([splice for splice in self.shared.splices if splice is not self])
        if not displaced:
            del self.shared.function.__globals__[self.hook_name]
