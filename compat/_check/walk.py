"""One pass over a file: what it binds, and each expression that may use torch, with its scope and guard."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from compat._check import guards
from compat._check.scopes import Scope, Unresolved, split_chain
from compat._check.uses import FileFacts, Guard, Reference

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def is_torch(module: str) -> bool:
    return module.partition(".")[0] == "torch"


@dataclass(slots=True)
class Sighting:
    node: ast.Import | ast.ImportFrom | ast.Attribute | ast.Call
    scope: Scope
    guard: Guard
    cell: int


class Walker(ast.NodeVisitor):
    def __init__(self, facts: FileFacts) -> None:
        self.facts = facts
        self.sightings: list[Sighting] = []
        self.scope, self.guard, self.cell = Scope(), guards.NONE, 0
        self.evaluates_annotations = True
        self.aliases: set[str] = set()

    def walk(self, cell: int, tree: ast.Module) -> None:
        self.cell = cell
        self.visit_all(tree.body)

    def visit_all(self, nodes: Iterable[ast.AST | None], guard: Guard = guards.NONE) -> None:
        """A statement may narrow `self.guard` for those after it. That ends with its block."""
        outer = self.guard
        self.guard |= guard
        for node in filter(None, nodes):
            self.visit(node)
        self.guard = outer

    @contextlib.contextmanager
    def inside(self, definition: ast.AST) -> Iterator[None]:
        outer, self.scope = self.scope, Scope(self.scope, definition)
        yield
        self.scope = outer

    def sight(self, node: ast.Import | ast.ImportFrom | ast.Attribute | ast.Call) -> None:
        self.sightings.append(Sighting(node, self.scope, self.guard, self.cell))

    def guard_of(self, test: ast.AST, *, is_flag: bool = False) -> Guard:
        guard = (guards.guard_of_flag if is_flag else guards.guard_of)(test, self.is_imported)
        for node in guards.parts_of(test) if guard.names else ():
            if isinstance(node, ast.Attribute) and self.is_imported(node):  # utils.HAS_FLEX
                self.facts.imported.setdefault(node.attr, node.attr)
        return guard

    def is_imported(self, node: ast.AST) -> bool:
        root = split_chain(node)[0]
        return isinstance(root, ast.Name) and (root.id in self.facts.imported or root.id in self.aliases)

    # Names

    def visit_Import(self, node: ast.Import) -> None:
        self.sight(node)
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            self.bind_import(alias.asname or module, module, Reference(module))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self.sight(node)
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            self.bind_import(alias.asname or alias.name, alias.name, Reference(module, (alias.name,)))
            if (module, alias.name) == ("__future__", "annotations"):
                self.evaluates_annotations = False

    def bind_import(self, name: str, original: str, reference: Reference) -> None:
        self.scope.bind(name, reference if is_torch(reference.module) else Unresolved.NOT_TORCH)
        self.facts.imported[name] = original
        if str(reference) == "torch.__version__":
            self.facts.flags[name] = guards.CERTAIN
        self.facts.packages.add(reference.module.partition(".")[0])

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.scope.bind(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        """The base class spends time here."""

    def visit_Attribute(self, node: ast.Attribute) -> None:
        root = split_chain(node)[0]
        if isinstance(root, ast.Name):
            self.sight(node)
        else:
            self.visit(root)

    def visit_Call(self, node: ast.Call) -> None:
        self.sight(node)
        self.visit_all([split_chain(node.func)[0], *node.args, *node.keywords])

    def visit_Assign(self, node: ast.Assign) -> None:
        self.assign(node.targets, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if self.evaluates_annotations and not isinstance(self.scope.definition, Function):
            self.visit(node.annotation)
        if node.value:
            self.assign([node.target], node.value)

    def assign(self, targets: list[ast.expr], value: ast.expr) -> None:
        self.visit(value)
        for target in targets:
            for part in target.elts if isinstance(target, ast.Tuple) else [target]:
                self.note_flag(guards.last_name(part), value, self.scope)
            if not isinstance(target, ast.Name):
                self.visit(target)
            elif self.is_imported(value):
                self.scope.bind(target.id, value)
                self.aliases.add(target.id)
            elif not (isinstance(value, ast.Constant) and value.value is None):  # a stand-in is never used
                self.scope.bind(target.id)

    def visit_Global(self, node: ast.Global) -> None:
        self.scope.elsewhere.update(dict.fromkeys(node.names, self.scope.module()))

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        for name in node.names:
            self.scope.elsewhere[name] = self.scope.owner_of(name) or self.scope.parent or self.scope

    def visit_MatchAs(self, node: ast.MatchAs | ast.ExceptHandler) -> None:
        if node.name:
            self.scope.bind(node.name)
        self.visit_all(ast.iter_child_nodes(node))

    visit_ExceptHandler = visit_MatchAs

    # Scopes

    def visit_FunctionDef(self, node: Function) -> None:
        given = node.args
        parameters = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
        self.visit_all([*given.defaults, *given.kw_defaults])
        if isinstance(node, ast.Lambda):
            body, guard = [ast.Expr(node.body)], guards.NONE
        else:
            body, guard = node.body, self.define(node)  # type: ignore[assignment]
            if self.evaluates_annotations:
                self.visit_all([node.returns, *(p.annotation for p in parameters if p)])
        with self.inside(node):
            for parameter in filter(None, parameters):
                self.scope.bind(parameter.arg)
            self.visit_all(body, guard)

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.visit_all([*node.bases, *node.keywords])
        guard = self.define(node)
        with self.inside(node):
            self.visit_all(node.body, guard)

    def define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> Guard:
        """Returns what the decorators ask, as `skipIf` does."""
        self.scope.bind(node.name)
        self.visit_all(node.decorator_list)
        guard = guards.NONE
        for decorator in node.decorator_list:
            guard |= self.guard_of(decorator)
        return guard

    def visit_ListComp(self, node: Comprehension) -> None:
        guard = guards.NONE
        with self.inside(node):
            for loop in node.generators:
                self.visit_all([loop.iter, loop.target, *loop.ifs], guard)
                for condition in loop.ifs:
                    guard |= self.guard_of(condition)
            self.visit_all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt], guard)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    # Guards

    def visit_If(self, node: ast.If | ast.While) -> None:
        self.visit(node.test)
        guard = self.guard_of(node.test)
        self.visit_all(node.body, guard)
        self.visit_all(node.orelse, guard)
        if guards.leaves(node.body) or guards.leaves(node.orelse):
            self.guard_the_rest(node.test, guard)

    visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit_all([node.test, node.msg])
        self.guard_the_rest(node.test, self.guard_of(node.test))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)
        name = guards.last_name(getattr(node.value, "func", None))
        if name.lstrip("_").startswith(("require", "check", "assert")):
            self.guard_the_rest(node.value, self.guard_of(ast.Name(name)))
        elif name == "importorskip":
            self.guard_the_rest(node.value, self.guard_of(node.value))

    def guard_the_rest(self, test: ast.expr, guard: Guard) -> None:
        if not guards.only_rules_out_older_releases(test):
            self.guard |= guard

    def visit_IfExp(self, node: ast.IfExp) -> None:
        self.visit(node.test)
        self.visit_all([node.body, node.orelse], self.guard_of(node.test))

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        guard = guards.NONE
        for value in node.values[:-1]:
            self.visit_all([value], guard)
            guard |= self.guard_of(value)
        self.visit_all(node.values[-1:], guard)

    def visit_Try(self, node: ast.Try) -> None:
        catches = guards.catches_a_break(handler.type for handler in node.handlers)
        catches = catches and not guards.only_imports_other_packages(node.body)
        self.visit_all([*node.body, *node.handlers, *node.orelse], guards.CERTAIN if catches else guards.NONE)
        self.visit_all(node.finalbody)
        tries_a_part_of_torch = any(
            isinstance(s, ast.Import | ast.ImportFrom) and ast.unparse(s).split()[1].startswith("torch.")
            for s in node.body
        )
        if catches and tries_a_part_of_torch and all(guards.leaves(h.body) for h in node.handlers):
            self.guard = guards.CERTAIN

    visit_TryStar = visit_Try  # type: ignore[assignment]

    def visit_With(self, node: ast.With) -> None:
        self.visit_all(node.items)
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        catchers = [
            c for c in calls if guards.last_name(c.func).startswith(("suppress", "raises", "assertRaises"))
        ]
        if guards.catches_a_break(exception for catcher in catchers for exception in catcher.args):
            self.visit_all(node.body, guards.CERTAIN)
        else:
            self.visit_all(node.body)

    def visit_Return(self, node: ast.Return) -> None:
        if node.value:
            self.visit(node.value)
            self.note_flag(getattr(self.scope.definition, "name", ""), node.value, self.scope.parent)

    def note_flag(self, name: str, value: ast.expr, scope: Scope | None) -> None:
        """`NEW = version >= "2.9"`, or `NEW = True` after an import in a `try`, may guard other code."""
        if isinstance(value, ast.Constant) and isinstance(value.value, bool | None):
            guard = self.guard
        elif isinstance(value, ast.Compare | ast.BoolOp | ast.UnaryOp | ast.Name):
            guard = self.guard_of(value, is_flag=True)
        elif not isinstance(value, ast.Call | ast.Subscript | ast.Attribute):
            return
        elif scope and not scope.parent:
            guard = self.guard_of(value, is_flag=True)
        else:
            guard = guards.guard_of_flag(value, self.is_imported)
            # Most locals are data. One about some version stays, as that may turn out to be torch's.
            if not (guard.is_certain or any(map(guards.asks_of_the_release, guard.names))):
                return
        if name and (guard.is_certain or guard.names):
            self.facts.flags[name] = self.facts.flags.get(name, guards.NONE) | guard
            if scope and not scope.parent:
                self.facts.exported.add(name)
