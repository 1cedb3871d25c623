"""Find the sequence in a forward graph, by the role of an axis and never by its size alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from compat.long_context import ops

# These take (batch, sequence, heads, features), or that without the batch.
_SEQUENCE_BEFORE_HEADS = ("_flash_attention_forward", "_efficient_attention_forward")
_RESHAPES = ("view", "_unsafe_view", "reshape")


@dataclass(frozen=True)
class TokenSequence:
    length: int
    # Values that have the sequence as an axis of their own, with that axis.
    carriers: list[tuple[Node, int]]


def _longest_leading_axis(node: Node) -> int:
    sizes = ops.shape(node)[:-1]
    return max(reversed(range(len(sizes))), key=sizes.__getitem__)


def _attention_operands(forward: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    for node in filter(ops.is_attention, forward):
        name = ops.op_name(node)
        for operand in ops.operands(node)[:3]:
            if (rank := len(ops.shape(operand))) < 3:
                continue
            if name in _SEQUENCE_BEFORE_HEADS:
                yield operand, rank - 3
            elif "scaled_dot_product" in name or str(node.target) == "flex_attention":
                yield operand, rank - 2
            else:
                yield operand, _longest_leading_axis(operand)


def _linear_operands(forward: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """3-D inputs and results of linear layers: only there is the last axis sure to hold the features."""
    for product in forward:
        if ops.op_name(product) not in ("mm", "addmm"):
            continue
        rows = ops.operands(product)[-2]
        unflattened = [(user, product) for user in product.users if ops.op_name(user) in _RESHAPES]
        if ops.op_name(rows) in _RESHAPES:
            unflattened.append((rows.all_input_nodes[0], rows))
        for node, flat in unflattened:
            if len(ops.shape(node)) == 3 and ops.shape(node)[-1] == ops.shape(flat)[-1]:
                yield node, _longest_leading_axis(node)


def find_sequence(forward: Sequence[Node]) -> TokenSequence:
    """The longest one; of length 0 if there is none."""
    found = list(_attention_operands(forward)) or list(_linear_operands(forward))
    length = max((ops.shape(node)[axis] for node, axis in found), default=0)
    return TokenSequence(length, [(node, axis) for node, axis in found if ops.shape(node)[axis] == length])
