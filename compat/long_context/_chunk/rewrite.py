"""Rewrite a forward and its backward so that their token-wise stretches run as loops over chunks."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _make_graph_module

from compat._graph import exact, hints, read
from compat._graph.axes import Axis
from compat.long_context._analysis.sequence import TokenSequence
from compat.long_context._analysis.tokens import follow_tokens
from compat.long_context._chunk.flow import Flow
from compat.long_context._chunk.heads import split_attention_backward
from compat.long_context._chunk.loop import Loop
from compat.long_context._chunk.op import chunk_loop
from compat.long_context._chunk.runtime import ChunkSize
from compat.long_context._chunk.schedule import schedule
from compat.long_context._chunk.symbols import Symbols
from compat.long_context._chunk.unpad import unpad_tokens
from compat.long_context._cost import workspaces


class CannotChunk(Exception):
    """Carries the reason for the log."""


class Sized(NamedTuple):
    chunk: ChunkSize
    scratch_bytes: int


class Rewritten(NamedTuple):
    module: GraphModule
    calls: dict[Node, Loop]


class Stages:
    """One graph, cut into loops and the nodes between them. The size of the chunks is still open."""

    def __init__(
        self, module: GraphModule, known: Mapping[str, Axis], sequence: TokenSequence, fused: bool
    ) -> None:
        graph, tokens = module.graph, exact.of(sequence.size)
        if any(map(hints.has_unknown_size, graph.nodes)):
            raise CannotChunk("the graph has sizes that depend on data")
        unpad_tokens(graph, tokens)
        self._module, self._symbols = module, Symbols(graph, tokens)
        self.axes = follow_tokens(graph, known, tokens) if self._symbols.is_known(tokens) else {}
        flow = Flow(graph, self.axes, self._symbols, sequence.length)
        mutated = False
        for node in flow.nodes:
            if mutated and node in flow.splits:
                raise CannotChunk("the graph mutates a tensor before its last token-wise op")
            mutated = mutated or read.is_mutation(node)
        position = {node: index for index, node in enumerate(flow.nodes)}
        self._stages = [
            Loop(flow, stage, position, fused) if stage.is_loop else stage.nodes for stage in schedule(flow)
        ]
        self.loops = [stage for stage in self._stages if isinstance(stage, Loop)]

    def rewrite(self, size_of: Callable[[Loop], Sized]) -> Rewritten:
        """A new module with the same inputs and outputs."""
        graph, copies, calls = Graph(), dict[Node, Any](), {}

        @functools.cache
        def size(expression: exact.Size) -> Any:
            return self._symbols.compute(expression, graph, whole)

        def whole(node: Node) -> Any:
            if node not in copies:
                is_derived = self._symbols.is_derived(node)
                copies[node] = (
                    size(exact.of(node.meta["val"])) if is_derived else graph.node_copy(node, whole)
                )
            return copies[node]

        for stage in self._stages:
            if not isinstance(stage, Loop):
                for node in stage:
                    whole(node)
                continue
            chunk, scratch_bytes = size_of(stage)
            inputs, symbols = [whole(each.source) for each in stage.inputs], list(map(size, stage.symbols))
            call = graph.call_function(chunk_loop(), (inputs, symbols, *chunk, stage.text))
            call.meta.update(
                {"val": [node.meta["val"] for node in stage.outputs], workspaces.KEY: scratch_bytes}
            )
            calls[call] = stage
            for place, node in enumerate(stage.outputs):
                # Under the old name, by which torch pairs a saved value with the backward's input.
                copies[node] = graph.create_node(
                    "call_function", operator.getitem, (call, place), name=node.name
                )
                copies[node].meta = dict(node.meta)
        graph.lint()
        rewritten = _make_graph_module(self._module, graph)  # its code is written when it is needed
        rewritten.meta.update(self._module.meta)
        return Rewritten(rewritten, calls)


def find_stages(
    forward: GraphModule, backward: GraphModule, sequence: TokenSequence, fused: bool
) -> tuple[Stages, Stages]:
    first = Stages(forward, {node.name: Axis(dim) for node, dim in sequence.carriers}, sequence, fused)
    known = {node.name: axis for node, axis in first.axes.items() if read.is_float(node)}
    # A gradient that the backward is given has the axis of a result of its shape.
    by_shape = {
        exact.shape(node): known[node.name] for node in read.outputs(forward.graph) if node.name in known
    }
    tangents = filter(read.is_tangent, backward.graph.find_nodes(op="placeholder"))
    known.update(
        {node.name: by_shape[exact.shape(node)] for node in tangents if exact.shape(node) in by_shape}
    )
    split_attention_backward(backward.graph)
    second = Stages(backward, known, sequence, fused)
    if not first.loops and not second.loops:
        raise CannotChunk("no token-wise stretch with a matmul was found")
    return first, second
