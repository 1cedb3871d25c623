"""The symbolic sizes of one graph, and the nodes from which a loop can be told their values."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from compat._graph import exact, ops, read, write

_PLAIN_ARGUMENTS = (int, float, str, type(None), torch.dtype, torch.layout, torch.memory_format, torch.device)


def _size_in(node: Node) -> exact.Size | None:
    value = node.meta.get("val")
    return exact.of(value) if isinstance(value, torch.SymInt) else None


class Symbols:
    def __init__(self, graph: Graph, tokens: exact.Size) -> None:
        self.tokens = tokens
        # For each symbol, an input that is its value, or an input and the dimension that has that size.
        self._origins: dict[Any, tuple[Node, int | None]] = {}
        inputs = graph.find_nodes(op="placeholder")
        for node in inputs:
            self._origins.update({size: (node, dim) for dim, size in enumerate(exact.shape(node))})
        self._origins.update({size: (node, None) for node in inputs if (size := _size_in(node)) is not None})

    def is_known(self, size: exact.Size) -> bool:
        if isinstance(size, int):
            return True
        return exact.is_polynomial(size) and exact.symbols(size) <= self._origins.keys()

    def is_derived(self, node: Node) -> bool:
        """A size that follows from the inputs. To read it from a tensor would need that tensor whole."""
        return node.op == "call_function" and (size := _size_in(node)) is not None and self.is_known(size)

    def can_describe(self, node: Node) -> bool:
        """Whether a program can hold this call."""
        sizes: list[exact.Size | None] = [
            _size_in(source) for source in node.all_input_nodes if not read.tensors(source)
        ]
        for value in (node, *read.operands(node)):
            if any(tensor.layout != torch.strided for tensor in read.tensors(value)):
                return False
            sizes += [size for tensor in read.tensors(value) for size in read.sizes(tensor, exact.of)]
        if not ops.is_view(node):
            sizes += [step for tensor in read.tensors(node) for step in exact.strides(tensor)]
        arguments = tree_leaves(map_arg((node.args, dict(node.kwargs)), lambda source: None))
        return all(size is not None and self.is_known(size) for size in sizes) and all(
            isinstance(item, _PLAIN_ARGUMENTS) for item in arguments
        )

    def compute(self, size: exact.Size, graph: Graph, copy_of: Callable[[Node], Node]) -> Any:
        """Add the nodes that give `size` to a graph that has copies of our inputs."""

        def combine(function: Any, left: Any, right: Any) -> Any:
            if isinstance(left, Node) or isinstance(right, Node):
                return write.call(graph, function, left, right)
            return function(left, right)

        def variable(symbol: Any) -> Any:
            if function := exact.FUNCTIONS.get(type(symbol).__name__):
                parts = (self.compute(exact.normalized(each), graph, copy_of) for each in symbol.args)
                return functools.reduce(functools.partial(combine, function), parts)
            origin, dim = self._origins[symbol]
            value = copy_of(origin)
            return value if dim is None else write.call(graph, torch.ops.aten.sym_size.int, value, dim)

        total = None
        for coefficient, factors in exact.terms(size):
            term: Any = None if coefficient == 1 and factors else coefficient
            for value in map(variable, factors):
                term = value if term is None else combine(operator.mul, term, value)
            total = term if total is None else combine(operator.add, total, term)
        return total
