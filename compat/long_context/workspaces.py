"""Memory that an op holds only while it runs."""

import math
from collections.abc import Iterable

import torch
from torch.fx import Node

from compat._nodes import argument, is_seeded
from compat.long_context import ops

# In the metadata of a loop's node.
KEY = "compat_scratch_bytes"
# Beside the pure and the random ops, these need little or nothing.
_FRUGAL_OPS = ops.names(
    "copy_ cumsum argmax argmin max min all flip roll index_put index_add scatter scatter_add _unsafe_index "
    "embedding_dense_backward select_backward nll_loss_forward nll_loss_backward _softmax_backward_data "
    "_log_softmax_backward_data native_layer_norm_backward empty new_zeros new_ones new_empty "
    "lift_fresh_copy _grouped_mm"
)


def _attention(node: Node, name: str) -> int:
    query, key = (ops.shape(argument(node, operand)) for operand in ("query", "key"))
    if "for_cpu" in name:
        # Each thread holds a block of scores, and in the backward one of their gradients.
        block = min(query[-2], 256) * min(key[-2], 512)
        return torch.get_num_threads() * block * (8 if "backward" in name else 4)
    if "backward" not in name:
        return 0
    # The query's gradient is summed in fp32, and those of grouped keys and values are first made per head.
    return math.prod(query) * (4 if query[:-2] == key[:-2] else 8)


def _sums_in_a_second_buffer(result: torch.Tensor) -> bool:
    """oneDNN does, in fp32, on a processor with no instructions for bf16."""
    return (
        result.is_cpu
        and result.dtype == torch.bfloat16
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and not torch.cpu._is_avx512_bf16_supported()
    )


def size(node: Node, result_bytes: int) -> int:
    name = ops.op_name(node)
    if "scaled_dot_product" in name:
        return _attention(node, name)
    if name in ("mm", "addmm") and _sums_in_a_second_buffer(node.meta["val"]):
        return 2 * result_bytes
    return int(node.meta.get(KEY, 0))


def _is_known(node: Node) -> bool:
    if not ops.namespace(node) or not ops.tensors(node):
        return True
    name = ops.op_name(node)
    if not name:
        return ops.is_loop(node) or ops.namespace(node) in ("prims", "inductor", "rngprims")
    return ops.is_pure(node) or is_seeded(node.target) or ops.is_attention(node) or name in _FRUGAL_OPS


def unknown(nodes: Iterable[Node]) -> list[str]:
    """The ops, such as a convolution or a custom one, whose library may take any amount."""
    return sorted({ops.maker_name(node) for node in nodes if not _is_known(node)})
