"""Count the FLOPs of matmuls and scaled dot-product attention."""

import math

from torch.fx import GraphModule, Node

from compat._nodes import argument
from compat.long_context import ops


def _of(node: Node) -> int:
    name = ops.op_name(node)
    if name in ops.MATMULS:
        return 2 * math.prod(ops.shape(node)) * ops.shape(ops.operands(node)[-1])[-2]
    if "scaled_dot_product" in name:
        query, key = (ops.shape(argument(node, operand)) for operand in ("query", "key"))
        # Two products forward and five backward, with no discount for a causal mask, as torch counts them.
        return 2 * math.prod(query) * key[-2] * (5 if "backward" in name else 2)
    return 0


def count(*modules: GraphModule) -> int:
    return sum(_of(node) for module in modules for node in module.graph.nodes)
