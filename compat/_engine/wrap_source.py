"""Wrapping by splice: of a function's whole body, or of a function nested in it."""

import ast
import copy
from collections.abc import Callable
from typing import Any

from compat._engine.errors import Mismatch
from compat._engine.splice import Spliced
from compat._engine.targets import Slot, check_parameters


def _parameters(function: ast.FunctionDef) -> tuple[list[str], list[str]]:
    args = function.args
    return [arg.arg for arg in args.posonlyargs + args.args], [arg.arg for arg in args.kwonlyargs]


class WrappedSource(Spliced):
    def __init__(self, slot: Slot, wrapper: Callable[..., Any], nested: str) -> None:
        self.wrapper, self.nested, self.active = wrapper, nested, True

        def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        super().__init__(slot, self._wrap_nested if nested else self._wrap_body, hook)

    def undo(self) -> None:
        self.active = False  # also in any copy that another library made of our source
        super().undo()

    def _wrap_body(self, tree: ast.FunctionDef, hook_name: str) -> None:
        positional, keyword = _parameters(tree)
        check_parameters(self.wrapper, positional, keyword)
        body = copy.copy(tree)
        # It is given every argument, so it needs no defaults, and each call would evaluate annotations.
        vararg, kwarg = (each and ast.arg(each.arg) for each in (tree.args.vararg, tree.args.kwarg))
        only = len(tree.args.posonlyargs)
        bare = [[ast.arg(name) for name in names] for names in (positional, keyword)]
        body.args = ast.arguments(
            bare[0][:only], bare[0][only:], vararg, bare[1], [None] * len(keyword), kwarg, []
        )
        body.name, body.decorator_list, body.returns = f"{hook_name}_body", [], None
        passed = [body.name, *positional]
        passed += [f"*{tree.args.vararg.arg}"] if tree.args.vararg else []
        passed += [f"{name}={name}" for name in keyword]
        passed += [f"**{tree.args.kwarg.arg}"] if tree.args.kwarg else []
        tree.body = [body, *ast.parse(f"return {hook_name}({', '.join(passed)})").body]

    def _wrap_nested(self, tree: ast.FunctionDef, hook_name: str) -> None:
        inner = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node is not tree]
        found = [node for node in inner if node.name == self.nested]
        if len(found) != 1:
            names = ", ".join(node.name for node in inner) or "none"
            raise Mismatch(f"one nested function {self.nested}", names)
        check_parameters(self.wrapper, *_parameters(found[0]))
        decorator = f"lambda original: lambda *args, **kwargs: {hook_name}(original, *args, **kwargs)"
        found[0].decorator_list.insert(0, ast.parse(decorator, mode="eval").body)
