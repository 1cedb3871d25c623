"""Turn a file's syntax trees into what it demands of torch."""

import ast
import copy
from collections.abc import Collection, Iterator

from compat._check.guards import last_name
from compat._check.scopes import Scope, Unresolved, split_chain
from compat._check.sources import Cell
from compat._check.uses import Arguments, Demand, FileFacts, Place, Reference, Use
from compat._check.walk import Function, Sighting, Walker, is_torch

# What is demanded, or that it cannot be told, and the node to point at.
Found = Iterator[tuple[Demand | None, ast.expr | ast.alias | ast.stmt]]


def read_facts(cells: list[Cell], methods: Collection[str] = ()) -> FileFacts:
    facts = FileFacts()
    if not any("torch" in cell.text or any(f".{name}(" in cell.text for name in methods) for cell in cells):
        return facts
    walker = Walker(facts)
    for cell in cells:
        walker.walk(cell.number, cell.tree)
    silenced = {cell.number: cell.silenced_lines() for cell in cells}
    lines = {cell.number: cell.text.split("\n") for cell in cells}
    for sighting in walker.sightings:
        for demand, node in (*_demands(sighting), *_method_call(sighting, walker, methods)):
            if demand is None:
                facts.unresolved += 1
                continue
            # The parser counts bytes, and editors characters.
            column = len(lines[sighting.cell][node.lineno - 1].encode()[: node.col_offset].decode()) + 1
            place = Place(sighting.cell, node.lineno, column)
            comment_lines = {node.lineno, sighting.node.lineno, sighting.node.end_lineno}
            (facts.uses if demand.reference.module else facts.methods).append(
                Use(place, demand, sighting.guard, bool(comment_lines & silenced[sighting.cell]))
            )
            if demand.assigns:
                facts.added.setdefault(str(demand.reference), place)
    return facts


def _demands(sighting: Sighting) -> Found:
    node, scope = sighting.node, sighting.scope
    if isinstance(node, ast.Import):
        yield from ((Demand(Reference(alias.name)), alias) for alias in node.names if is_torch(alias.name))
    elif isinstance(node, ast.ImportFrom):
        if not node.level and node.module and is_torch(node.module):
            for alias in node.names:
                names = () if alias.name == "*" else (alias.name,)
                yield Demand(Reference(node.module, names)), alias
                if not names:
                    yield None, alias
    elif isinstance(node, ast.Attribute):
        yield from _chain(node, scope, assigns=isinstance(node.ctx, ast.Store))
    else:
        yield from _chain(node.func, scope, call=_arguments(node))
        yield from _call_through_super(node, scope)
        yield from _name_in_a_string(node, scope)


def _method_call(sighting: Sighting, walker: Walker, methods: Collection[str]) -> Found:
    call = sighting.node
    if not (
        isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr in methods
    ):
        return
    # As `torch.fmax` and `numpy.fmax` are.
    is_function = isinstance(call.func.value, ast.Name) and walker.is_imported(call.func)
    if not is_function:
        end = copy.copy(call.func)  # a chain of calls may span lines, so it points at the method's name
        end.lineno, end.col_offset = end.end_lineno or 1, (end.end_col_offset or 0) - len(end.attr)
        yield Demand(Reference("", (end.attr,)), call=_arguments(call)), end


def _chain(
    node: ast.expr, scope: Scope, *more: str, call: Arguments | None = None, assigns: bool = False
) -> Found:
    root, attributes = split_chain(node)
    bound = scope.meaning_of(root)
    if isinstance(bound, Reference):
        yield Demand(bound.dot(*attributes, *more), bound, call, assigns=assigns), node
    elif bound is Unresolved.MAYBE_TORCH:
        yield None, node


def _arguments(call: ast.Call) -> Arguments:
    positional = [argument for argument in call.args if not isinstance(argument, ast.Starred)]
    keywords = tuple(keyword.arg for keyword in call.keywords if keyword.arg)
    literals = {
        each.arg or "": each.value.value for each in call.keywords if isinstance(each.value, ast.Constant)
    }
    are_all = len(positional) + len(keywords) == len(call.args + call.keywords)
    return Arguments(len(positional), keywords, are_all, literals)


def _call_through_super(call: ast.Call, scope: Scope) -> Found:
    root, attributes = split_chain(call.func)
    if not (isinstance(root, ast.Call) and last_name(root.func) == "super" and len(attributes) == 1):
        return
    body = scope.parent
    if not (isinstance(scope.definition, Function) and body and body.parent):
        return
    cls = body.definition
    if not isinstance(cls, ast.ClassDef) or (root.args and last_name(root.args[0]) != cls.name):
        return
    bases = [base.value if isinstance(base, ast.Subscript) else base for base in cls.bases]
    meanings = [body.parent.meaning_of(base) for base in bases if last_name(base) not in ("ABC", "Generic")]
    if len(meanings) == 1 and isinstance(base := meanings[0], Reference):
        yield Demand(base.dot(*attributes), base, _arguments(call), on_instance=True), call
    elif set(meanings) - {Unresolved.NOT_TORCH}:
        yield None, call  # another base may answer


def _name_in_a_string(call: ast.Call, scope: Scope) -> Found:
    """`mock.patch("torch.a.b")`, `patch.object(torch.a, "b")`, `import_module("torch.a")` and their kin."""
    function = last_name(call.func)
    if function not in ("patch", "object", "setattr", "getattr", "import_module"):
        return
    nodes = [*call.args, *(k.value for k in call.keywords if k.arg in ("target", "attribute", "name"))]
    first, second, *_ = [n.value if isinstance(n, ast.Constant) else None for n in nodes] + [None, None]
    creates = any(k.arg in ("create", "raising") for k in call.keywords) or (
        function == "setattr" and isinstance(call.func, ast.Name)
    )
    if isinstance(first, str) and is_torch(first) and all(map(str.isidentifier, first.split("."))):
        reference = (
            Reference(first) if function == "import_module" else Reference("torch").dot(*first.split(".")[1:])
        )
        yield Demand(reference, assigns=creates), nodes[0]
    elif isinstance(second, str) and function != "patch" and not (function == "getattr" and len(nodes) > 2):
        target = scope.meaning_of(nodes[0])
        if isinstance(target, Reference):
            yield Demand(target.dot(second), target, assigns=creates), nodes[1]
