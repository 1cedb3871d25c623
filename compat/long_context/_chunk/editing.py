"""Look into a loop that is already in a graph, and switch off values inside it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from compat.long_context._chunk.bodies import graph_of
from compat.long_context._chunk.program import Input, Size, Step, Term, Value, decode, encode


def body_of(loop: Node) -> Graph:
    """For reading only. Its nodes are the loop's values in order, and then what leads to its outputs."""
    _, symbols, *_, text = list[Any](loop.args)
    return _body(text, len(symbols))


@functools.lru_cache(maxsize=64)
def _body(text: str, symbol_count: int) -> Graph:
    program = decode(text)
    graph = graph_of(program, [2] * (symbol_count + 1)).graph
    (end,) = graph.find_nodes(op="output")
    outputs = []
    with graph.inserting_before(end):
        for output in program.outputs:
            terms = tuple(end.args[0][place] for place in output.terms)
            outputs.append(graph.call_function(torch.ops.aten.mm.default, terms) if terms[1:] else terms[0])
    end.args = (outputs,)
    return graph


def zero_values(loop: Node, flags: Node, flag_count: int, flag_by_value: Mapping[int, int]) -> None:
    """Make each of these values zero, for all that read it, whenever its entry of `flags` is true."""
    inputs, symbols, *size, text = list[Any](loop.args)
    program = decode(text)
    input_count = len(program.inputs) + 1
    steps: list[Step] = []
    renamed: list[Value] = []

    def append(step: Step) -> Value:
        steps.append(step)
        return Value(input_count + len(steps) - 1)

    def rename(item: Any) -> Any:
        if isinstance(item, Value):
            return renamed[item.number]
        return tuple(map(rename, item)) if type(item) is tuple else item

    for number, made in enumerate([*program.inputs, *program.steps]):
        if isinstance(made, Step):
            value = append(Step(made.op, rename(made.args), rename(made.kwargs)))
        else:
            value = Value(number + 1)
        if number in flag_by_value:
            flag = append(Step("aten.select.int", (Value(0), 0, flag_by_value[number])))
            value = append(Step("aten.masked_fill.Scalar", (value, flag, 0)))
        renamed.append(value)
    edited = program._replace(
        inputs=(Input((Size((Term(flag_count),)),), None), *program.inputs),
        steps=tuple(steps),
        results=rename(program.results),
    )
    loop.args = ([flags, *inputs], symbols, *size, encode(edited))
