"""Which of a backward graph's values come from which tangents, and where zero tangents can turn into NaN."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from compat._graph import ops, read

# By their order among the graph's tangent inputs.
Tangents = frozenset[int]

# These are zero only if all the arguments at these positions are.
_ADDENDS = {
    **dict.fromkeys(("add", "sub", "copy", "slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("as_strided_scatter", "prims.add"), (0, 1)),
    **dict.fromkeys(("cat", "stack"), (0,)),
    **dict.fromkeys(("masked_fill", "masked_scatter", "constant_pad_nd", "put"), (0, 2)),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), (0, 2)),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"), (0, 3)),
    **dict.fromkeys(("index_fill", "_unsafe_masked_index_put_accumulate"), (0, 3)),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "addr"), (0, 1, 2)),
    "where": (1, 2),
}
# Of the other pointwise ops, only these are zero wherever the tangent is.
_SCALINGS = {"mul", "div", "neg", "abs", "clone", "_to_copy", "prims.convert_element_type", "conj_physical"}
_FILL_POSITIONS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "_efficientzerotensor"}
_LOOP = "compat.chunk_loop"


@dataclass(frozen=True)
class Flow:
    sources: Tangents = frozenset()
    # Whether it is zero, but for zero times infinity, if its sources are. With no sources it is a constant.
    vanishes: bool = False
    # Whether zero tangents may have met an infinity on the way here.
    may_be_nan: bool = False


@dataclass
class Masks:
    """The values to force to zero when all of their sources are missing, by their node's position."""

    values: dict[int, Tangents] = field(default_factory=dict)
    # The same for the values inside each of `min_cut`'s loops.
    loops: dict[int, dict[int, Tangents]] = field(default_factory=dict)

    def sources(self) -> list[Tangents]:
        inside = (sources for values in self.loops.values() for sources in values.values())
        return list(dict.fromkeys([*self.values.values(), *inside]))


class Analysis(NamedTuple):
    # For each output, the tangents without which it is nothing, if there are such.
    output_sources: list[Tangents | None]
    # For each input, the tangents without which its value does not matter, if there are such.
    input_readers: list[Tangents | None]
    masks: Masks


def analyse(graph: Graph) -> Analysis:
    inputs = [node for node in graph.nodes if read.is_tangent(node) and "token" not in node.name]
    flows = {node: Flow(frozenset([number]), vanishes=True) for number, node in enumerate(inputs)}
    outputs, masks = _follow(graph, flows, frozenset(range(len(inputs))))
    sources = [flow.sources if flow.sources and flow.vanishes else None for flow in outputs]
    return Analysis(sources, _input_readers(graph, flows), masks)


def _input_readers(graph: Graph, flows: dict[Node, Flow]) -> list[Tangents | None]:
    readers: dict[Node, Tangents | None] = {}
    for node in reversed(graph.nodes):
        if flows[node].sources or node.op == "output":
            readers[node] = flows[node].sources if flows[node].vanishes else None
        else:
            known = [each for user in node.users if (each := readers[user]) is not None]
            readers[node] = frozenset().union(*known) if len(known) == len(node.users) else None
    return [readers[node] for node in graph.find_nodes(op="placeholder")]


def _follow(graph: Graph, flows: dict[Node, Flow], everything: Tangents) -> tuple[list[Flow], Masks]:
    """`flows` has those of the inputs, and gets the others."""
    masks = Masks()
    places = {node: place for place, node in enumerate(graph.nodes)}
    loop_outputs: dict[Node, list[Flow]] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            flows.setdefault(node, Flow())
        elif read.op_name(node) == _LOOP:
            loop_outputs[node], inside = _follow_loop(node, flows, everything)
            masks.loops.update({places[node]: inside} if inside else {})
            flows[node] = Flow()
        elif node.target is operator.getitem and node.args[0] in loop_outputs:
            flows[node] = loop_outputs[node.args[0]][node.args[1]]
        else:
            flow = flows[node] = _flow_of(node, flows)
            for source in node.all_input_nodes:
                ends_here = flow.sources and (flow.sources != flows[source].sources or not flow.vanishes)
                if ends_here and flows[source].may_be_nan and flows[source].sources != everything:
                    masks.values[places[source]] = flows[source].sources
                    flows[source] = replace(flows[source], may_be_nan=False)
            if flow.vanishes and any(flows[source].may_be_nan for source in node.all_input_nodes):
                flows[node] = replace(flow, may_be_nan=True)
    returned = graph.find_nodes(op="output")[0].args[0]
    return [flows[value] if isinstance(value, Node) else Flow() for value in returned], masks


def _follow_loop(
    loop: Node, flows: dict[Node, Flow], everything: Tangents
) -> tuple[list[Flow], dict[int, Tangents]]:
    from compat.long_context._chunk.editing import body_of

    body = body_of(loop)
    arguments: Any = loop.args[0]
    given = dict(zip(body.find_nodes(op="placeholder"), map(flows.__getitem__, arguments), strict=False))
    outputs, masks = _follow(body, given, everything)
    return outputs, masks.values


def _flow_of(node: Node, flows: dict[Node, Flow]) -> Flow:
    """As if no input could be NaN."""
    name = read.op_name(node)
    if name.startswith("sym_"):
        return Flow()
    if name in _ZEROS or (name in _FILL_POSITIONS and node.args[_FILL_POSITIONS[name]] == 0):
        return Flow(vanishes=True)
    inputs = [flows[source] for source in node.all_input_nodes]
    sources: Tangents = frozenset().union(*(flow.sources for flow in inputs))
    # A derivative that is always zero, as that of `sign`, still gives eager a gradient.
    if name == "add" and not all(flow.sources for flow in inputs):
        return Flow(sources)
    if name in _ADDENDS:
        addends = tree_leaves([node.args[place] for place in _ADDENDS[name] if place < len(node.args)])
        return Flow(sources, all(flows[x].vanishes if isinstance(x, Node) else x == 0 for x in addends))
    if not sources:
        return Flow(vanishes=ops.is_view(node) and inputs[0].vanishes)
    if not (_keeps_zero(node, flows) and all(flow.vanishes for flow in inputs if flow.sources)):
        return Flow(sources)
    factors = [source for source in node.all_input_nodes if not flows[source].sources]
    # A size or a count is finite, but may be zero.
    return Flow(sources, True, any(name == "div" or _may_be_float(factor) for factor in factors))


def _may_be_float(node: Node) -> bool:
    if "val" not in node.meta:
        return True
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in read.tensors(node))


def _keeps_zero(node: Node, flows: dict[Node, Flow]) -> bool:
    name = read.op_name(node)
    if node.target is operator.getitem or name == "higher_order.flex_attention_backward":
        return True
    # A collective, or any op that we do not know, may bring in another rank's gradient.
    if not name or ops.is_custom(node):
        return ops.is_attention(node)
    if name == "div":
        return not (isinstance(node.args[1], Node) and flows[node.args[1]].sources)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return name in _SCALINGS or name.endswith("_backward")
    return not read.is_mutation(node) and not name.startswith(
        ("ones_", "new_ones", "full_", "new_full", "rand")
    )
