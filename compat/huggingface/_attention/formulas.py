"""Read a dense bias as a formula of smaller tensors, which can be worked out for a few queries at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from compat.huggingface._attention import nodes
from compat.huggingface._attention.nodes import example, expect, function_of, shape_of
from compat.huggingface._attention.scores import FUNCTIONS, SEES, Operand, ScoreOp, name_of


def _without_leading_ones(node: Any) -> tuple[Any, ...]:
    shape = shape_of(node)
    return shape[next((place for place, size in enumerate(shape) if size != 1), len(shape)) :]


def _only_broadcasts(node: Any) -> bool:
    name = function_of(node)
    if name == "getitem":
        keeps_entries = all(each in (None, ..., slice(None)) for each in nodes.index_of(node))
    else:
        keeps_entries = name in ("view", "reshape") and example(node).dtype == example(node.args[0]).dtype
    return name == "expand" or (
        keeps_entries and _without_leading_ones(node) == _without_leading_ones(node.args[0])
    )


def _is_view_of_an_input(node: Any) -> bool:
    is_slice = function_of(node) == "getitem" and all(
        isinstance(each, slice) for each in nodes.index_of(node)
    )
    return node.op == "placeholder" or (is_slice and _is_view_of_an_input(node.args[0]))


class Formula:
    """It raises `Unreadable` unless `node` follows from the mask, inputs and tensors that are not dense."""

    def __init__(self, node: Node, first_place: int) -> None:
        self._square, self._first_place = shape_of(node)[-2:], first_place
        expect(len(self._square) == 2 and self._square[0] == self._square[1] != 1)
        self.operands: list[Node] = []
        self.steps: list[Node] = []
        self.mask: Node | None = None
        self.has_dense_input = False
        self.argument = self._read(node)

    def _operand(self, node: Any, *, is_table: bool = False) -> Operand:
        expect(len(shape_of(node)) <= 4)
        self.operands.append(node)
        return Operand(self._first_place + len(self.operands) - 1, is_table)

    def _selection(self, node: Any) -> ScoreOp:
        """A mask that is true at given keys. It has a spare last column, for the indices that are invalid."""
        if function_of(node) == "contiguous":
            self.steps.append(node)
            node = node.args[0]
        expect(function_of(node) == "getitem" and function_of(zeros := node.args[0]) == "zeros")
        expect(len(nodes.index_of(node)) == 2)
        (dots, columns), (scatter, *others) = nodes.index_of(node), zeros.users
        expect(dots is ... and isinstance(columns, slice) and (columns.start, columns.step) == (None, None))
        expect(
            others == [node]
            and function_of(scatter) == "scatter_"
            and not scatter.kwargs
            and not scatter.users
        )
        _, dim, index, value = scatter.args
        expect(dim == -1 and value is True and example(zeros).dtype == torch.bool)
        expect(shape_of(zeros) == (*shape_of(index)[:-1], self._square[1] + 1))
        self.steps += [node, zeros, scatter]
        if len(shape_of(index)) == 3:
            with index.graph.inserting_after(index):
                index, value = index.graph.call_method("unsqueeze", (index, 1)), example(index).unsqueeze(1)
            index.meta["example_value"] = value
        return ScoreOp("selected", (self._operand(index, is_table=True), SEES), "bool")

    def _read(self, node: Any) -> Any:
        if (number := nodes.constant(node)) is not None:
            return number
        if found := nodes.layouts_mask(node):
            expect(self.mask in (None, found[0]))
            self.mask = found[0]
            return found[1]
        expect(isinstance(example(node), Tensor))
        if shape_of(node)[-2:] != self._square:
            return self._operand(node)
        if _is_view_of_an_input(node):
            self.has_dense_input = True
            return self._operand(node)
        expect(len(shape_of(node)) <= 4 and not nodes.has_effects(node))
        self.steps.append(node)
        name, dtype = function_of(node), name_of(example(node).dtype)
        if name == "unsqueeze" and node.args[1:] == (1,) and len(shape_of(node)) == 4:
            return self._selection(node.args[0])
        if name == "getitem" and function_of(node.args[0]) == "zeros":
            return self._selection(node)
        if _only_broadcasts(node):
            return self._read(node.args[0])
        if nodes.is_cast(node):
            return ScoreOp("to", (self._read(node.args[0]),), dtype)
        expect(name in FUNCTIONS and name not in ("to", "max") and not node.kwargs)
        if name == "gather":
            table, dim, index = node.args
            expect(
                dim in (-1, 3) and len(shape_of(index)) == 4 and shape_of(table)[:3] == shape_of(index)[:3]
            )
            return ScoreOp(name, (self._operand(table, is_table=True), self._read(index)), dtype)
        arguments = tuple(map(self._read, node.args))
        expect(name in ("where", "add", "sub", "mul") or isinstance(arguments[0], tuple))
        return ScoreOp(name, arguments, dtype)
