"""Put back the copies that a graph needs, after a pass has removed the ops that change no value."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from compat._graph import ops, read

aten = torch.ops.aten
_SCATTERS = {"slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "index_put"}
_SCATTERS |= {"scatter", "scatter_add", "scatter_reduce"}


# On a joint graph's output: by the place of each result that was a copy, how many views lay on top of it.
_FORMER_COPIES = "compat_former_copies"


def _output(graph: Graph) -> Any:
    return graph.find_nodes(op="output")[0]


def _results(graph: Graph) -> dict[int, Node]:
    """By place, the tensors that the graph returns."""
    returned = _output(graph).args[0]
    places = enumerate(returned if isinstance(returned, list | tuple) else ())
    return {place: node for place, node in places if isinstance(node, Node) and _is_tensor(node)}


def _is_tensor(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not value.is_meta


def _is_dropout(node: Node) -> bool:
    """One that drops nothing is traced as a copy, but makes none in eager."""
    return any("dropout" in str(source).lower() for _, source in node.meta.get("source_fn_stack", [])[-1:])


def _views(node: Node) -> list[Node]:
    """From this node back to its base, which is left out."""
    return [node, *_views(node.all_input_nodes[0])] if ops.is_view(node) else []


def _writes(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def _memory(node: Node) -> Node:
    base = ops.base_of(node)
    return _memory(base.all_input_nodes[0]) if base.target is aten.copy_.default else base


def _clone_before(place: Node, source: Node, like: torch.Tensor | None = None) -> Node:
    with place.graph.inserting_before(place):
        clone = place.graph.call_function(aten.clone.default, (source,))
    if like is None:
        with source.meta["val"].fake_mode:
            like = source.meta["val"].clone()
    clone.meta["val"] = like
    if "partitioner_tag" in source.meta:
        clone.meta["partitioner_tag"] = source.meta["partitioner_tag"]
    return clone


class Aliasing:
    """Which memory each result has, as a graph is now."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values = {node: node.meta.get("val") for node in graph.nodes}
        self.bases = {place: ops.base_of(node) for place, node in _results(graph).items()}
        self.views = {place: set(_views(node)) for place, node in _results(graph).items()}
        self.gradients: set[Node] = set()
        for node in graph.nodes:
            if read.is_tangent(node) or not self.gradients.isdisjoint(node.all_input_nodes):
                self.gradients.add(node)

    def separate_results(self) -> bool:
        """Copy each result that has come to share memory with an input or another result. True if any had."""
        results = _results(self.graph)
        # By memory: the old bases that now lie in it, each with its places among the results.
        tenants: defaultdict[Node, dict[Node, list[int]]] = defaultdict(dict)
        for place, base in self.bases.items():
            # Autograd expects gradients to share memory.
            if place in results and base not in self.gradients:
                tenants[_memory(results[place])].setdefault(base, []).append(place)
        # Inductor may run an op such as `index_put` on the input that its result is written to.
        written = {ops.base_of(node) for write in _writes(self.graph) for node in write.all_input_nodes}
        in_inputs = {node for node in written if torch.Tag.pointwise not in getattr(node.target, "tags", ())}
        separated = False
        for memory, bases in tenants.items():
            moved_in = [base for base in bases if base._erased]
            is_free = memory.op == "call_function" and memory not in in_inputs and len(moved_in) == len(bases)
            for base in moved_in[1:] if is_free else moved_in:
                self._copy(base, bases[base])
                separated = True
            for place in bases[moved_in[0]] if is_free and not _is_dropout(moved_in[0]) else ():
                depth = len(self.views[place].intersection(_views(results[place])))
                _output(self.graph).meta.setdefault(_FORMER_COPIES, {})[place] = depth
        return separated

    def _copy(self, base: Node, places: list[int]) -> None:
        output = _output(self.graph)
        returned = list(output.args[0])
        clones: dict[Node, Node] = {}
        for place in places:
            own_views = [view for view in _views(returned[place]) if view in self.views[place]]
            source = own_views[-1].all_input_nodes[0] if own_views else returned[place]
            if source in clones.values():
                continue
            if source not in clones:
                if source.meta["val"] is self.values[base] and source in self.values:
                    source.meta["val"] = self.values[source]  # the pass gave it the removed op's
                first = next(node for node in self.graph.nodes if node > source and node.op != "placeholder")
                clones[source] = _clone_before(
                    first, source, None if ops.is_view(source) else self.values[base]
                )
            if own_views:
                own_views[-1].replace_input_with(source, clones[source])
            else:
                returned[place] = clones[source]
        output.args = (type(output.args[0])(returned),)


def separate_from_saved(joint: Graph, forward: Graph, result_count: int) -> bool:
    """Copy each result that was a copy, and now lies in a value saved for the backward. True if any does."""
    output, results = _output(forward), _results(forward)
    saved = {_memory(node) for place, node in results.items() if place >= result_count}
    copies: dict[Node, Node] = {}

    def copied(node: Node, depth: int) -> Node:
        if node not in copies and depth and ops.is_view(node):
            source = node.all_input_nodes[0]
            copy = copied(source, depth - 1)
            with forward.inserting_before(output):
                copies[node] = forward.node_copy(node, lambda other: copy if other is source else other)
        elif node not in copies:
            copies[node] = _clone_before(output, node)
        return copies[node]

    returned = list(output.args[0])
    for place, depth in _output(joint).meta.get(_FORMER_COPIES, {}).items():
        if place < result_count and _memory(returned[place]) in saved:
            returned[place] = copied(returned[place], depth)
    output.args = (type(output.args[0])(returned),)
    return bool(copies)


def copy_before_overwriting(graph: Graph) -> bool:
    """Copy each input that would be overwritten before it is written to another. True if there was one."""
    first_write: dict[Node, Node] = {}
    copied = False
    for write in sorted(_writes(graph)):
        target, source = write.args[:2]
        if isinstance(source, Node) and (earlier := first_write.get(ops.base_of(source))):
            for view in reversed(_views(source)):
                if view > earlier:
                    earlier.prepend(view)
            write.update_arg(1, _clone_before(earlier, source))
            copied = True
        if isinstance(target, Node) and target.op == "placeholder":
            first_write.setdefault(target, write)
    return copied


def _span(node: Node) -> tuple[Any, ...]:
    """What a slice or a select, or the scatter that undoes it, covers: its dim, start, end and step."""
    dim = read.argument(node, "dim") % read.rank(node.all_input_nodes[0])
    if read.op_name(node).startswith("select"):
        return dim, read.argument(node, "index")
    return dim, read.argument(node, "start") or 0, read.argument(node, "end"), read.argument(node, "step")


def _cannot_collide(scatter: Node, source: Node) -> bool:
    """Whether the source is the very part that is written, or another index of the same dim."""
    kind = read.op_name(scatter).removesuffix("_scatter")
    if (
        kind not in ("slice", "select")
        or read.op_name(source) != kind
        or source.args[0] is not scatter.args[0]
    ):
        return False
    return _span(scatter)[0] == _span(source)[0] if kind == "select" else _span(scatter) == _span(source)


def copy_before_shifting(graph: Graph) -> None:
    """Copy what is scattered into the tensor that it is a part of, as Inductor may do that in place."""
    for node in list(graph.nodes):
        if read.op_name(node) in _SCATTERS:
            _copy_colliding_sources(node)


def _copy_colliding_sources(scatter: Node) -> None:
    def copied(source: Node) -> Node:
        collides = ops.base_of(source) is memory and not _cannot_collide(scatter, source)
        return _clone_before(scatter, source) if collides else source

    memory = ops.base_of(scatter.all_input_nodes[0])
    # By position, since the source may be the target itself, as in `x[order] = x.clone()`.
    scatter.args = (*scatter.args[:1], *map_arg(scatter.args[1:], copied))
    scatter.kwargs = map_arg(scatter.kwargs, copied)
