"""Find the random numbers that a backward graph would draw a second time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from compat._graph.read import argument, is_seeded

# Arguments that switch an op's randomness off when they are 0 or False.
_SWITCHES = ("dropout_p", "dropout", "train", "training")


def _may_draw(op: Any) -> bool:
    # Attention kernels from other libraries take `dropout_p`, but seldom carry the tag.
    return isinstance(op, torch._ops.OpOverload) and (
        is_seeded(op) or any(parameter.name == "dropout_p" for parameter in op._schema.arguments)
    )


def _subgraph_nodes(node: fx.Node) -> Iterator[fx.Node]:
    for source in node.all_input_nodes:
        if source.op == "get_attr":
            attribute = getattr(node.graph.owning_module, str(source.target), None)
            if isinstance(attribute, fx.GraphModule):
                yield from attribute.graph.nodes


def draws_random_numbers(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(map(_may_draw, node.args)) or any(map(draws_random_numbers, _subgraph_nodes(node)))
    return _may_draw(node.target) and not any(argument(node, name) == 0 for name in _SWITCHES)


def results_to_save(node: fx.Node, needed: set[fx.Node]) -> list[fx.Node]:
    """A tuple cannot be saved, so for an op with several results these are the needed ones."""
    if isinstance(node.meta.get("val"), tuple | list):
        return [result for user in node.users if user in needed for result in results_to_save(user, needed)]
    return [node]
