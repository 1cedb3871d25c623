"""Read an FX node's call and value, whatever its op."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves


@functools.cache
def _name_of(target: Any) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if not isinstance(target, torch._ops.OpOverload):
        return ""
    return str(target.overloadpacket).removeprefix("aten.")


def op_name(node: Node) -> str:
    """`mm` for any overload of `aten.mm`, and `prims.iota` for another namespace. Empty if it is no op."""
    return _name_of(node.target) if node.op == "call_function" else ""


def maker_name(node: Node) -> str:
    """The op behind a value, as plans name it."""
    source = node.all_input_nodes[0] if is_getitem(node) else node
    name = op_name(source).removeprefix("prims.")
    return name if name and "." not in name else str(source.target)


def argument(node: Node, name: str, default: Any = None) -> Any:
    """An op's argument by its name in the schema."""
    for position, parameter in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        if parameter.name == name:
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(name, parameter.default_value)
    return default


def is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def tensors(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    leaves = tree_leaves(value) if isinstance(value, tuple | list | dict) else ()
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def sizes(tensor: torch.Tensor, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    """`convert` is spared where all are ints, as planning asks this more than anything else."""
    return tuple(map(convert, tensor.shape) if tensor._has_symbolic_sizes_strides else tensor.shape)


def shape(node: Node, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    return sizes(found[0], convert) if (found := tensors(node)) else ()


def rank(node: Node) -> int:
    """Of the node's first tensor."""
    return found[0].ndim if (found := tensors(node)) else 0


def is_float(node: Node) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors(node))


def operands(node: Node) -> list[Node]:
    """The inputs that hold tensors, in the order of the arguments, repeats included."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return [source for source in found if tensors(source)]


def outputs(graph: Graph, count: int | None = None) -> list[Node]:
    """Of the first `count` places. A forward or joint graph begins with what its caller gets."""
    return [value for value in graph.find_nodes(op="output")[0].args[0][:count] if isinstance(value, Node)]


def ancestors(roots: Iterable[Node], stop_at: Iterable[Node] = ()) -> set[Node]:
    """The nodes that must run to compute `roots`, when the values of `stop_at` are at hand."""
    known, found, waiting = set(stop_at), set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.all_input_nodes
    return found
