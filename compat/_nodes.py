"""Read an FX node's call, as each of our graph passes must."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node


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


def ancestors(roots: Iterable[Node], stop_at: Iterable[Node] = ()) -> set[Node]:
    """The nodes that must run to compute `roots`, when the values of `stop_at` are at hand."""
    known, found, waiting = set(stop_at), set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.all_input_nodes
    return found
