"""Write the program for one loop.

In the body every value has all the chunk's tokens. Where a slice of the sequence lacks some, they hold
other values. What is computed from those is masked before any sum or use as an index, and is never stored.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from compat._graph import exact, read
from compat._graph.axes import Axis, Split
from compat._graph.rules import Kind, rule_of
from compat.long_context._chunk.flow import Flow, Read
from compat.long_context._chunk.program import (
    CHUNK_LENGTH,
    Argument,
    Constant,
    Device,
    Input,
    Output,
    Program,
    Size,
    Step,
    Term,
    Value,
    Window,
)

_POSITIONS = Axis(0)


def is_product(node: Node, split: Split) -> bool:
    """A matmul over the tokens. The body returns its factors, so that it can be added in place."""
    return node.target is torch.ops.aten.mm.default and not split.result


class Lowering:
    def __init__(self, flow: Flow, nodes: list[Node], inputs: list[Read]) -> None:
        self._flow, self._nodes, self._inputs = flow, nodes, inputs
        # The graph's symbols that the program uses, in the order of its variables.
        self.symbols: list[Any] = []
        self._steps: list[Step] = []
        axes = [axis for node in nodes for axis in (flow.splits[node].result, *flow.splits[node].operands)]
        self._takes_positions = any(axis and axis.missing for axis in axes)
        self._values: dict[Read, Value] = {}

    def _size(self, size: exact.Size, *factors: int) -> Size:
        """`factors` are variables that multiply it."""
        terms = exact.terms(size)
        self.symbols += dict.fromkeys(
            symbol for _, symbols in terms for symbol in symbols if symbol not in self.symbols
        )
        return Size(tuple(Term(count, (*factors, *map(self._variable, symbols))) for count, symbols in terms))

    def _variable(self, symbol: Any) -> int:
        return 1 + self.symbols.index(symbol)

    def _sizes(self, sizes: Iterable[exact.Size]) -> tuple[Size, ...]:
        return tuple(map(self._size, sizes))

    def _chunk_shape(self, shape: Iterable[exact.Size], axis: Axis | None) -> tuple[Size, ...]:
        return tuple(
            self._size(exact.product([axis.outer, axis.inner]), CHUNK_LENGTH)
            if axis and dim == axis.dim
            else self._size(size)
            for dim, size in enumerate(shape)
        )

    def _window(self, axis: Axis | None) -> Window | None:
        if axis is None:
            return None
        return Window(axis.dim, self._size(axis.outer), self._size(axis.inner), axis.lead, axis.trail)

    def _emit(self, op: str, *args: Argument, **kwargs: Argument) -> Value:
        self._steps.append(Step(op, args, tuple(kwargs.items())))
        return Value(len(self._inputs) + self._takes_positions + len(self._steps) - 1)

    @functools.cached_property
    def _positions(self) -> Value:
        return self._emit("aten.reshape.default", Value(len(self._inputs)), (-1,))

    def _receive(self, number: int, each: Read) -> Value:
        value, axis = Value(number), each.axis
        if axis is None:
            return value
        if axis.missing:
            last = self._size(exact.normalized(self._flow.symbols.tokens - axis.missing - 1))
            places = self._emit("aten.sub.Tensor", self._positions, axis.lead)
            places = self._emit("aten.clamp.default", places, 0, last)
            value = self._emit("aten.index_select.default", value, axis.dim + 1, places)
        return self._emit("aten.reshape.default", value, self._chunk_shape(exact.shape(each.source), axis))

    def _where_present(self, value: Argument, like: Node, axis: Axis, filler: Argument) -> Argument:
        """`value` for the tokens that `axis` has, and `filler` for the others."""
        if not axis.missing:
            return value
        end = self._size(exact.normalized(self._flow.symbols.tokens - axis.trail))
        after_lead = self._emit("aten.ge.Scalar", self._positions, axis.lead)
        present = self._emit(
            "aten.logical_and.default", after_lead, self._emit("aten.lt.Scalar", self._positions, end)
        )
        spread = self._chunk_shape([axis.outer, 0, axis.inner], Axis(1))
        present = self._emit(
            "aten.expand.default", self._emit("aten.reshape.default", present, (1, -1, 1)), spread
        )
        present = self._emit("aten.reshape.default", present, self._chunk_shape([1] * read.rank(like), axis))
        if not isinstance(filler, Value):
            fake = like.meta["val"]
            filler = self._emit(
                "aten.full.default",
                (),
                filler,
                dtype=Constant.of(fake.dtype),
                device=Device(str(fake.device)),
            )
        return self._emit("aten.where.self", present, value, filler)

    def _argument(self, item: Any, operands: list[Argument]) -> Argument:
        """Takes the tensors from the front of `operands`."""
        match item:
            case Node() if read.tensors(item):
                return operands.pop(0)
            case Node():
                return self._size(exact.of(item.meta["val"]))
            case list() | tuple():
                return tuple(self._argument(part, operands) for part in item)
            case torch.dtype() | torch.layout() | torch.memory_format():
                return Constant.of(item)
            case torch.device():
                return Device(str(item))
        return item

    def _call(self, node: Node, split: Split, operands: list[Argument]) -> Argument:
        rule, shape = rule_of(node), functools.partial(self._chunk_shape, exact.shape(node), split.result)
        if rule.reshapes:  # a chunk's strides may rule out a view, and squeeze would drop a chunk of one
            return self._emit("aten.reshape.default", operands[0], shape())
        if cut := split.cut:
            if cut.part is None:
                return operands[0]
            part: Any = split.operands[cut.part]
            if part == split.result:
                return operands[cut.part]
            filler = operands[0] if isinstance(cut.filler, Node) else cut.filler
            return self._where_present(operands[cut.part], node, part, filler)
        args = [self._argument(item, operands) for item in node.args]
        kwargs = {name: self._argument(item, operands) for name, item in node.kwargs.items()}
        if rule.shape_argument:
            names = [parameter.name for parameter in node.target._schema.arguments]  # type: ignore[union-attr]
            args[names.index(rule.shape_argument)] = shape()
        return self._emit("getitem" if read.is_getitem(node) else str(node.target), *args, **kwargs)

    def _lower(self, node: Node) -> list[Any]:
        """The values that give the node's result: one, or a product's two factors."""
        split, reads = self._flow.splits[node], self._flow.reads(node)
        operands: list[Argument] = [self._values[each] for each in reads]
        takes_indices = rule_of(node).kind in (Kind.LOOKUP, Kind.SCATTER)
        for place, (source, axis) in enumerate(reads):
            if axis and (not split.result or (takes_indices and not read.is_float(source))):
                operands[place] = self._where_present(operands[place], source, axis, 0)
        if is_product(node, split):
            return operands
        value: Any = self._call(node, split, operands)
        if split.result:
            self._values[Read(node, split.result)] = value
        return [value]

    def program(self, outputs: list[Node], use_inductor: bool) -> Program:
        splits, tokens = self._flow.splits, self._flow.symbols.tokens
        self._values = {each: self._receive(number, each) for number, each in enumerate(self._inputs)}
        terms = {node: self._lower(node) for node in self._nodes}
        results = list(dict.fromkeys(value for node in outputs for value in terms[node]))
        inputs = [(exact.shape(each.source), each.axis) for each in self._inputs]
        inputs += [((tokens,), _POSITIONS)] * self._takes_positions
        return Program(
            self._size(tokens),
            tuple(Input(self._sizes(shape), self._window(axis)) for shape, axis in inputs),
            self._takes_positions,
            tuple(self._steps),
            tuple(results),
            tuple(
                Output(
                    self._sizes(exact.shape(node)),
                    self._sizes(exact.strides(fake)),
                    Constant.of(fake.dtype),
                    Device(str(fake.device)),
                    self._window(splits[node].result),
                    tuple(map(results.index, terms[node])),
                )
                for node in outputs
                for fake in read.tensors(node)
            ),
            max(rule_of(node).sums_multiples_of if not splits[node].result else 1 for node in self._nodes),
            use_inductor,
        )
