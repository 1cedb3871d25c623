"""A loop over chunks as plain data. It travels inside the compiled graph, so a disk cache holds all of it."""

import base64
import json
import operator
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from compat.long_context import ops
from compat.long_context.axes import RESHAPES, Axis

_SIZE_ARGUMENT = {"expand": 1, "full": 0, "slice_backward": 1}
_NAMED_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class Output:
    """A full-size result. With an axis it is filled chunk by chunk; without, the chunks are summed."""

    shape: list[int]
    stride: list[int]
    dtype: str
    device: str
    axis: Axis | None
    # Which of the body's results. Two are the factors of a product, which is accumulated in place.
    terms: list[int]

    def allocate(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or getattr(torch, self.dtype)
        return torch.empty_strided(self.shape, self.stride, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Program:
    tokens: int
    chunk: int
    use_inductor: bool
    inputs: list[Axis | None]
    # [op, args, kwargs]. Values are numbered from the inputs on.
    steps: list[Any]
    results: list[int]
    outputs: list[Output]

    def encode(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(asdict(self)).encode())).decode()

    @classmethod
    def decode(cls, text: str) -> "Program":
        fields = json.loads(zlib.decompress(base64.b64decode(text)))
        fields["inputs"] = [axis and Axis(*axis) for axis in fields["inputs"]]
        fields["outputs"] = [
            Output(**{**o, "axis": o["axis"] and Axis(*o["axis"])}) for o in fields["outputs"]
        ]
        return cls(**fields)

    def body(self, length: int) -> GraphModule:
        """The graph that handles one chunk of `length` tokens."""
        graph = Graph()
        values = [graph.placeholder(f"input_{index}") for index in range(len(self.inputs))]

        def decode(item: Any) -> Any:
            match item:
                case list():
                    return [decode(element) for element in item]
                case {"value": index}:
                    return values[index]
                case {"per_token": count}:
                    return count * length
                case {"constant": name}:
                    return getattr(torch, name)
                case {"device": name}:
                    return torch.device(name)
            return item

        for op, args, kwargs in self.steps:
            target = operator.getitem if op == "getitem" else operator.attrgetter(op)(torch.ops)
            named = {name: decode(item) for name, item in kwargs.items()}
            values.append(graph.call_function(target, tuple(decode(args)), named))
        graph.output(tuple(values[index] for index in self.results))
        return GraphModule({}, graph)


def _encode(item: Any, number: Callable[[], int]) -> Any:
    if isinstance(item, Node):
        return {"value": number()}
    if isinstance(item, list | tuple):
        return [_encode(element, number) for element in item]
    if isinstance(item, _NAMED_CONSTANTS):
        return {"constant": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, int | float | str | None):
        return item
    raise TypeError(f"cannot encode {item!r}")


def can_encode(node: Node) -> bool:
    try:
        _encode([node.args, list(node.kwargs.values())], int)
    except TypeError:
        return False
    return all(
        t.layout == torch.strided for value in (node, *node.all_input_nodes) for t in ops.tensors(value)
    )


def encode_step(node: Node, axis: Axis | None, operands: list[int]) -> list[Any]:
    """`node` as it runs on a chunk, given its result's axis and the numbers of its operands."""
    number = iter(operands).__next__
    args = _encode(node.args, number)
    kwargs = {name: _encode(item, number) for name, item in node.kwargs.items()}
    name, sizes = ops.op_name(node), list[Any](ops.shape(node))
    if axis:
        sizes[axis.dim] = {"per_token": axis.outer * axis.inner}
    if name in RESHAPES:  # a chunk's strides may rule out a view, and squeeze would drop a chunk of one
        return ["aten.reshape.default", [args[0], sizes], {}]
    if name in _SIZE_ARGUMENT:
        args[_SIZE_ARGUMENT[name]] = sizes
    return ["getitem" if ops.is_getitem(node) else str(node.target), args, kwargs]
