"""The names that a module's source binds, for those that this build or machine does not."""

import ast
from collections.abc import Iterator

from compat._check.entries import OPEN


def declared_names(tree: ast.Module, *, only_conditional: bool) -> set[str]:
    statements = [s for s in tree.body if not only_conditional or isinstance(s, ast.If | ast.Try)]
    names = {name for statement in statements for name in _bound_by(statement)}
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            names.update(name for s in statement.body if isinstance(s, ast.Global) for name in s.names)
        elif isinstance(statement, ast.Delete):
            names -= {target.id for target in statement.targets if isinstance(target, ast.Name)}
    if only_conditional:
        return names - {"*"}
    return names - {"*"} | ({OPEN} if names & {"*", "__getattr__"} else set())


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.If) and _never_holds_on_import(node.test):
        for statement in node.orelse:
            yield from _bound_by(statement)
    elif not isinstance(node, ast.comprehension | ast.Expr):
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _never_holds_on_import(test: ast.expr) -> bool:
    return ast.unparse(test).rpartition(".")[2] in ("TYPE_CHECKING", "__name__ == '__main__'")
