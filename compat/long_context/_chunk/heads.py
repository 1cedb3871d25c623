"""Run FlashAttention's backward on a few heads at a time. Its workspace is four times the query."""

import functools
import math
import operator

import torch
from torch.fx import Graph, Node, map_arg

from compat._graph import hints, read, write

aten = torch.ops.aten
_MOST_PARTS = 4
# For each kernel that accepts any strides: the size of query from which a part still fills the device.
_LEAST_BYTES = {"_scaled_dot_product_flash_attention_backward": 2**27, "compat.attention_backward": 2**27}
# The query's, of the backward's inputs. In a deep graph the split adds launches and leaves the peak as it is.
_LEAST_SHARE = 1 / 40
_HAVE_HEADS = 6  # the gradient, the query, key and value, the result and its log-sum-exp


def _split(node: Node, parts: int) -> None:
    call = functools.partial(write.call, node.graph)

    def part_of(operand: Node, index: int) -> Node:
        heads = hints.shape(operand)[1] // parts
        return call(aten.slice.Tensor, operand, 1, index * heads, (index + 1) * heads)

    with node.graph.inserting_before(node):
        results = []
        for index in range(parts):
            sliced = {each: part_of(each, index) for each in read.operands(node)[:_HAVE_HEADS]}
            lse = read.operands(node)[_HAVE_HEADS - 1]
            sliced[lse] = call(aten.clone.default, sliced[lse], memory_format=torch.contiguous_format)
            args = map_arg(node.args, lambda each, sliced=sliced: sliced.get(each, each))  # type: ignore[misc]
            results.append(call(node.target, *args, **node.kwargs))
        for user in list(node.users):
            # Token by token, as the kernel's own results are stored, so that later views still hold.
            pieces = [call(operator.getitem, each, user.args[1]) for each in results]
            joined = call(
                aten.cat.default, [call(aten.permute.default, each, [0, 2, 1, 3]) for each in pieces], 2
            )
            user.replace_all_uses_with(call(aten.permute.default, joined, [0, 2, 1, 3]))
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _is_token_major(node: Node) -> bool:
    _, heads, _, features = hints.shape(node)
    return [hints.of(step) for step in node.meta["val"].stride()[1:]] == [features, heads * features, 1]


def _is_plain(node: Node) -> bool:
    """Whether a fused kernel computes all heads alike."""
    if read.op_name(node) != "compat.attention_backward":
        return not read.argument(node, "dropout_p") and read.argument(node, "attn_mask") is None
    extras = (read.argument(node, name) for name in ("operands", "seed", "scores_at_once"))
    return not any(extras)


def split_attention_backward(graph: Graph) -> None:
    """Edits the graph."""
    held = sum(map(hints.nbytes, graph.find_nodes(op="placeholder")))
    for node in [node for node in graph.nodes if read.op_name(node) in _LEAST_BYTES]:
        query, key = (read.argument(node, name) for name in ("query", "key"))
        heads = [each.meta["val"].shape[1] for each in (query, key)]
        is_large = hints.nbytes(query) >= max(_LEAST_BYTES[read.op_name(node)], _LEAST_SHARE * held)
        if not _is_plain(node) or not is_large or not all(isinstance(each, int) for each in heads):
            continue
        if (parts := math.gcd(heads[1], _MOST_PARTS)) > 1 and all(map(_is_token_major, node.users)):
            _split(node, parts)
