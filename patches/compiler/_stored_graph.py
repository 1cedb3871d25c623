"""A graph and the layout of its inputs as plain data, which torch's compile cache can hold."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate


@dataclass(frozen=True)
class _Op:
    name: str

    def __reduce__(self) -> Any:
        from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

        if self.name.startswith("higher_order.triton_kernel"):
            raise BypassAOTAutogradCache("the number of a Triton kernel holds in this process only")
        return _Op, (self.name,)


@dataclass(frozen=True)
class _Value:
    place: int


@dataclass(frozen=True)
class _TorchConstant:
    name: str


class _Node(NamedTuple):
    op: str
    target: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]


class StoredGraph:
    def __init__(self, module: GraphModule) -> None:
        places = {node: place for place, node in enumerate(module.graph.nodes)}

        def plain(item: Any) -> Any:
            if isinstance(item, Node):
                return _Value(places[item])
            if isinstance(item, torch._ops.HigherOrderOperator):
                return _Op(f"higher_order.{item.name()}")
            if isinstance(item, torch.memory_format | torch.layout):
                return _TorchConstant(str(item).removeprefix("torch."))
            return _Op(str(item)) if isinstance(item, torch._ops.OpOverload) else item

        self.nodes = [
            _Node(
                node.op,
                *map_aggregate((node.target, node.args, node.kwargs), plain),  # type: ignore[misc]
                {key: node.meta[key] for key in ("custom",) if key in node.meta},
            )
            for node in places
        ]
        names = [node.target for node in places if node.op in ("get_attr", "call_module")]
        values = {name: operator.attrgetter(name)(module) for name in names}
        self.attributes = {
            name: StoredGraph(value) if isinstance(value, GraphModule) else value
            for name, value in values.items()
        }

    def __deepcopy__(self, memo: Any) -> "StoredGraph":
        return self

    def load(self) -> GraphModule:
        graph, nodes = Graph(), list[Node]()

        def real(item: Any) -> Any:
            if isinstance(item, _Value):
                return nodes[item.place]
            if isinstance(item, _TorchConstant):
                return getattr(torch, item.name)
            return operator.attrgetter(item.name)(torch.ops) if isinstance(item, _Op) else item

        for op, *call, meta in self.nodes:
            target, args, kwargs = list[Any](map_aggregate(tuple(call), real))  # type: ignore[arg-type]
            nodes.append(graph.create_node(op, target, args, dict(kwargs)))
            nodes[-1].meta.update(meta)
        attributes = {
            name: value.load() if isinstance(value, StoredGraph) else value
            for name, value in self.attributes.items()
        }
        return GraphModule(attributes, graph)


class TensorLayout(NamedTuple):
    """Each number is an int, or an expression of the graph's symbols."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, torch.SymInt) else number


def layout_of(example: Any) -> Any:
    """A `TensorLayout`, an expression for an int, or None for an input of another kind."""
    if not isinstance(example, torch.Tensor):
        return _expression(example) if isinstance(example, torch.SymInt) else None
    shape, stride = (tuple(map(_expression, numbers)) for numbers in (example.shape, example.stride()))
    return TensorLayout(shape, stride, _expression(example.storage_offset()), example.dtype, example.device)


class Binding(NamedTuple):
    """Where a call shows a symbol's value: an int input, or an index into a tensor's sizes and strides."""

    place: int
    index: int | None  # type: ignore[assignment]

    def value(self, args: Sequence[Any]) -> int:
        given = args[self.place]
        if self.index is None:
            return int(given)
        return int((*given.shape, *given.stride(), given.storage_offset())[self.index])


def bindings(layouts: Sequence[Any]) -> dict[sympy.Symbol, Binding]:
    def numbers() -> Iterator[tuple[Any, Binding]]:
        for place, layout in enumerate(layouts):
            if isinstance(layout, TensorLayout):
                for index, number in enumerate((*layout.shape, *layout.stride, layout.offset)):
                    yield number, Binding(place, index)
            else:
                yield layout, Binding(place, None)

    found: dict[sympy.Symbol, Binding] = {}
    for number, binding in numbers():
        if isinstance(number, sympy.Symbol):
            found.setdefault(number, binding)
    return found
