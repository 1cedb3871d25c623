"""Which torch object a name stands for. A name that is bound to different things stands for none."""

import ast
import enum
from dataclasses import dataclass, field

from compat._check.uses import Reference


class Unresolved(enum.Enum):
    NOT_TORCH = enum.auto()
    MAYBE_TORCH = enum.auto()


Meaning = Reference | Unresolved


def split_chain(node: ast.AST) -> tuple[ast.AST, tuple[str, ...]]:
    """`a.b.c` gives the node `a` and `("b", "c")`."""
    attributes: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute):
        attributes = (node.attr, *attributes)
        node = node.value
    return node, attributes


@dataclass(eq=False)
class Scope:
    parent: "Scope | None" = None
    definition: ast.AST | None = None
    bindings: dict[str, list[Meaning | ast.expr]] = field(default_factory=dict)
    # Names declared global or nonlocal, with the scope that they belong to.
    elsewhere: "dict[str, Scope]" = field(default_factory=dict)
    _meanings: dict[str, Meaning] = field(default_factory=dict)

    def bind(self, name: str, value: Meaning | ast.expr = Unresolved.NOT_TORCH) -> None:
        self.elsewhere.get(name, self).bindings.setdefault(name, []).append(value)

    def module(self) -> "Scope":
        return self.parent.module() if self.parent else self

    def owner_of(self, name: str) -> "Scope | None":
        scope: Scope | None = self
        while scope:
            if name in scope.bindings and (scope is self or not isinstance(scope.definition, ast.ClassDef)):
                return scope
            scope = scope.parent
        return None

    def meaning_of(self, node: ast.AST) -> Meaning:
        """To be asked once the whole file is read."""
        root, attributes = split_chain(node)
        if not isinstance(root, ast.Name) or not (owner := self.owner_of(root.id)):
            return Unresolved.NOT_TORCH
        meaning = owner._own_meaning(root.id)
        return meaning.dot(*attributes) if isinstance(meaning, Reference) else meaning

    def _own_meaning(self, name: str) -> Meaning:
        if name not in self._meanings:
            self._meanings[name] = Unresolved.NOT_TORCH  # for `x = x.y`
            found = {self.meaning_of(v) if isinstance(v, ast.expr) else v for v in self.bindings[name]}
            # `import torch.nn as nn` and `from torch import nn` mean the same.
            self._meanings[name] = (
                min(found, key=repr) if len(set(map(str, found))) == 1 else Unresolved.MAYBE_TORCH
            )
        return self._meanings[name]
