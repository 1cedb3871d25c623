"""Rewrite a forward or backward graph so that its token-wise stretches run as loops over chunks."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compat.long_context import liveness, ops, workspaces
from compat.long_context.axes import Axis
from compat.long_context.loop_op import TILE, accumulator_dtype, chunk_loop_op
from compat.long_context.loop_program import Output, Program, encode_step
from compat.long_context.schedule import Schedule


class CannotChunk(Exception):
    """Carries the reason for the log."""


class _Loop:
    """The program for one stretch: its pinned nodes, and the floating ones that they need."""

    def __init__(
        self, schedule: Schedule, pinned: list[Node], outputs: list[Node], position: dict[Node, int]
    ):
        self.schedule, self.outputs = schedule, outputs
        self.members, pending = set(pinned), list(pinned)
        while pending:
            for source, axis in schedule.reads(pending.pop()):
                if (
                    schedule.is_floating(source)
                    and schedule.flows(source, axis)
                    and source not in self.members
                ):
                    self.members.add(source)
                    pending.append(source)
        self.nodes = sorted(self.members, key=position.__getitem__)
        self.inputs = list(
            dict.fromkeys(
                read for node in self.nodes for read in schedule.reads(node) if not self._is_inside(*read)
            )
        )

    def _is_inside(self, source: Node, axis: Axis | None) -> bool:
        return source in self.members and self.schedule.flows(source, axis)

    def _is_product(self, node: Node) -> bool:
        return node.target is torch.ops.aten.mm.default and not self.schedule.splits[node].result

    def program(self, tokens: int, chunk: int, use_inductor: bool) -> Program:
        numbers = {read: index for index, read in enumerate(self.inputs)}
        steps: list[Any] = []
        terms: dict[Node, list[int]] = {}
        for node in self.nodes:
            axis = self.schedule.splits[node].result
            operands = [numbers[read] for read in self.schedule.reads(node)]
            if self._is_product(node):
                terms[node] = operands
            else:
                terms[node] = [numbers.setdefault((node, axis), len(self.inputs) + len(steps))]
                steps.append(encode_step(node, axis, operands))
        results = list(dict.fromkeys(number for node in self.outputs for number in terms[node]))
        outputs = [
            Output(
                list(value.shape),
                list(value.stride()),
                str(value.dtype).removeprefix("torch."),
                str(value.device),
                self.schedule.splits[node].result,
                [results.index(number) for number in terms[node]],
            )
            for node in self.outputs
            for value in [node.meta["val"]]
        ]
        return Program(
            tokens, chunk, use_inductor, [axis for _, axis in self.inputs], steps, results, outputs
        )

    def scratch_bytes(self, share: float, fused: bool) -> int:
        """What the loop holds beside its inputs and outputs."""
        products = [node for node in self.nodes if self._is_product(node)]
        results = [*self.outputs, *(factor for node in products for factor in node.all_input_nodes)]
        chunked = {node for node in self.nodes if self.schedule.splits[node].result}
        chunked.update(ops.base_of(node) for node, axis in self.inputs if axis)
        body = liveness.peak(
            [node for node in self.nodes if not self._is_product(node)],
            results,
            fused=fused,
            size=lambda node: int(ops.nbytes(node) * (share if node in chunked else 1)),
        ).total
        copies = sum(ops.nbytes(node) * share for node, axis in self.inputs if axis and axis.outer > 1)
        sums = [node.meta["val"] for node in self.outputs if not self.schedule.splits[node].result]
        narrow = [value.numel() for value in sums if accumulator_dtype(value.dtype) != value.dtype]
        if not narrow:
            return int(body + copies)
        # The fp32 totals are twice their outputs, and are cast one at a time.
        return int(2 * sum(narrow) + max(body + copies + 6 * min(max(narrow), TILE), 2 * max(narrow)))


def _check(graph: Graph, schedule: Schedule) -> None:
    mutated = False
    for node in graph.nodes:
        if mutated and node in schedule.splits:
            raise CannotChunk("the graph mutates a tensor before its last token-wise op")
        mutated = mutated or ops.is_mutation(node)


def chunk_graph(module: GraphModule, tokens: int, chunk: int, use_inductor: bool) -> GraphModule:
    """A new module with the same inputs and outputs. Each loop's node records its workspace."""
    if any(map(ops.is_symbolic, module.graph.nodes)):
        raise CannotChunk("the graph has dynamic shapes; compile with dynamic=False to chunk it")
    schedule = Schedule(module.graph, tokens)
    _check(module.graph, schedule)
    steps = schedule.steps()
    position = {node: index for index, node in enumerate(schedule.nodes)}
    step_of = {node: index for index, step in enumerate(steps) for node in step}
    leaves_step = {
        source
        for node in step_of
        for source, _ in schedule.placed_sources(node)
        if step_of[source] != step_of[node]
    }
    graph, copies = Graph(), dict[Node, Node]()

    def whole(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, whole)
        return copies[node]

    for step in steps:
        # Only a matmul makes a stretch worth a loop; Inductor fuses the rest anyway.
        if step[0] in schedule.pinned and any(ops.op_name(node) in ops.MATMULS for node in step):
            loop = _Loop(schedule, step, [node for node in step if node in leaves_step], position)
            _call_loop(graph, loop, loop.program(tokens, chunk, use_inductor), whole, copies)
        else:
            for node in step:
                whole(node)
    graph.lint()
    chunked = GraphModule(module, graph)
    chunked.meta.update(module.meta)
    return chunked


def _call_loop(
    graph: Graph, loop: _Loop, program: Program, whole: Callable[[Node], Node], copies: dict[Node, Node]
) -> None:
    call = graph.call_function(chunk_loop_op(), ([whole(node) for node, _ in loop.inputs], program.encode()))
    call.meta["val"] = [node.meta["val"] for node in loop.outputs]
    call.meta[workspaces.KEY] = loop.scratch_bytes(program.chunk / program.tokens, program.use_inductor)
    for index, node in enumerate(loop.outputs):
        # Under the old name, by which torch pairs a saved value with the backward's input.
        copies[node] = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
        copies[node].meta = dict(node.meta)
