"""Read single nodes of a graph that Dynamo has made."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from compat._graph import exact
from compat.huggingface._attention.scores import SEES, MaskValues

CASTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "clone"}
_SYNONYMS = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "truediv": "div",
    "itruediv": "div",
    "maximum": "max",
    "__eq__": "eq",
    "__ne__": "ne",
}


class Unreadable(Exception):
    """These nodes are no attention that we can describe."""


def expect(condition: Any) -> None:
    if not condition:
        raise Unreadable


def function_of(node: Any) -> str:
    """The same name for a method, an operator and a function of torch. Empty for any other."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_known = node.op == "call_method" or any(
        vars(each).get(name) is node.target for each in (torch, F, operator)
    )
    return _SYNONYMS.get(name, name) if is_known else ""


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def shape_of(node: Any) -> tuple[Any, ...]:
    expect(isinstance(example(node), Tensor))
    return tuple(map(exact.of, example(node).shape))


def argument_of(node: Any, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def is_along_keys(node: Any) -> bool:
    source = node.args[0][0] if function_of(node) == "cat" else node.args[0]
    return argument_of(node, 1, "dim") in (-1, len(shape_of(source)) - 1)


def is_cast(node: Any) -> bool:
    if function_of(node) not in CASTS or not isinstance(example(node), Tensor):
        return False
    return example(node).device == example(node.args[0]).device


def is_float_cast(node: Any) -> bool:
    return is_cast(node) and example(node).is_floating_point() and example(node.args[0]).is_floating_point()


def is_dense_mask(node: Any) -> bool:
    return isinstance(node, Node) and str(node.target).startswith("compat.dense_mask")


def layouts_mask(node: Any) -> tuple[Node, MaskValues] | None:
    """The node that makes the mask from a layout, and the entries that `node` has in place of its own."""
    if is_dense_mask(node):
        return node, SEES._replace(seen=node.args[2], hidden=node.args[3]).to(example(node).dtype)
    name = function_of(node)
    takes_all = name == "getitem" and all(isinstance(each, slice) or each is ... for each in index_of(node))
    if not (takes_all or is_cast(node) or name in ("invert", "logical_not", "bool")):
        return None
    if not (found := layouts_mask(node.args[0])) or shape_of(node) != shape_of(node.args[0]):
        return None
    maker, values = found
    if name in ("invert", "logical_not"):
        expect(values.dtype == "bool")
        values = values._replace(seen=not values.seen, hidden=not values.hidden)
    return maker, values.to(example(node).dtype)


def index_of(node: Any) -> tuple[Any, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)


def constant(node: Any) -> float | None:
    if type(node) in (int, float):
        return node
    if function_of(node) in ("full", "tensor") and not shape_of(node):
        given = (
            argument_of(node, 1, "fill_value")
            if function_of(node) == "full"
            else argument_of(node, 0, "data")
        )
        return given if type(given) in (int, float) else None
    return None


def has_effects(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_logical = name in ("and_", "or_", "not_", "__eq__", "__ne__")
    is_in_place = (name.endswith("_") and not is_logical) or name in (
        "iadd",
        "isub",
        "imul",
        "itruediv",
        "setitem",
    )
    is_call = node.op.startswith("call")
    return is_call and (
        is_in_place or "grad" in name or "out" in node.kwargs or bool(node.kwargs.get("inplace"))
    )
