"""Keep a rebuilt forward from reading inputs that may have changed since.

Callers may overwrite any input that autograd does not save, even through `.data`, which nothing detects.
So the backward gets a copy of such an input, or the values made from it are saved.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from compat.long_context import ops


def _uncast(node: Node) -> Node:
    node = ops.base_of(node)
    is_cast = ops.op_name(node) in ("_to_copy", "convert_element_type")
    return _uncast(node.all_input_nodes[0]) if is_cast else node


def _is_dense(node: Node) -> bool:
    """Whether a clone has the same strides."""
    expected = 1
    for stride, size in sorted(zip(map(ops.hint, node.meta["val"].stride()), ops.shape(node), strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def protect(forward: Sequence[Node], bans: dict[Node, bool]) -> list[Node]:
    """Ban the readers of each such input, or return it to be copied if that takes less memory."""
    in_forward = set(forward)
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in forward[0].graph.nodes:
        for source in [] if ops.is_view(node) else node.all_input_nodes:
            readers[ops.base_of(source)].append(node)
    mutated = {ops.base_of(n.all_input_nodes[0]) for n in forward[0].graph.nodes if ops.is_mutation(n)}
    saved_by_autograd = {
        _uncast(value)
        for value, nodes in readers.items()
        if any(node not in in_forward and node.op != "output" for node in nodes)
    }
    # Autograd saves the indices only if the table is being trained, and then it is as steady as any weight.
    lookups = [ops.operands(node) for node in forward if ops.op_name(node) == "embedding"]
    saved_by_autograd |= {_uncast(table) for table, ids in lookups if _uncast(ids) in saved_by_autograd}

    to_copy = []
    for value, nodes in readers.items():
        is_exposed = value.op == "placeholder" and ops.tensors(value) and value not in saved_by_autograd
        rebuilt = [node for node in nodes if bans.get(node) is False]
        if value in mutated:
            bans.update({node: True for node in nodes if node in in_forward and "recompute" not in node.meta})
        elif is_exposed and rebuilt:
            is_cheaper = ops.nbytes(value) <= sum(map(ops.nbytes, rebuilt))
            if is_cheaper and all(map(ops.is_pure, nodes)) and _is_dense(value):
                to_copy.append(value)
            else:
                bans.update(dict.fromkeys(rebuilt, True))
    return to_copy


def save_copies(saved: Sequence[Node], to_copy: Collection[Node]) -> list[Node]:
    """Make the graph read a clone of each of these inputs that the backward needs."""
    from torch.utils.checkpoint import CheckpointPolicy  # slow to import, and `import compat` gets here

    copies = {}
    for value in dict.fromkeys(base for base in map(ops.base_of, saved) if base in to_copy):
        graph = value.graph
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            copy = copies[value] = graph.call_function(torch.ops.aten.clone.default, (value,))
        for user in [user for user in value.users if user is not copy]:
            user.replace_input_with(value, copy)
        copy.meta.update(val=value.meta["val"].clone(), recompute=CheckpointPolicy.MUST_SAVE)
    return [copies.get(node, node) for node in saved]
