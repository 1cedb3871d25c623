"""Read an FX node's call, as each of our graph passes must."""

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
