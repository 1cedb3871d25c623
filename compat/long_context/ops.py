"""What we know about the ops and values of an ATen graph. Whatever is not listed is unknown."""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from compat._nodes import is_seeded


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = names("mm addmm bmm baddbmm")
# Elementwise, though not every release tags them so.
_ELEMENTWISE = names(
    "_to_copy convert_element_type clone copy fma where masked_fill zeros_like ones_like full_like "
    "gelu gelu_backward silu silu_backward native_dropout_backward"
)
REDUCTIONS = names("sum mean amax amin any var var_mean logsumexp")
MOVES = names(
    "cat constant_pad_nd embedding gather index index_select repeat slice_scatter select_scatter "
    "slice_backward full zeros ones scalar_tensor iota arange tril triu"
)
_LIBRARY_KERNELS = names("convolution convolution_backward _grouped_mm _scaled_mm _scaled_grouped_mm _int_mm")
# Other prims share a name with an ATen op but not its arguments.
_PRIMS = names("convert_element_type fma iota")
_NORMALIZATIONS = names("_softmax _safe_softmax _log_softmax native_layer_norm _fused_rms_norm")


def op_name(node: Node) -> str:
    """`mm` for any overload of `aten.mm`; empty for whatever is not ATen's."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return ""
    name = str(target.overloadpacket.__name__)
    return name if target.namespace == "aten" or (target.namespace == "prims" and name in _PRIMS) else ""


def namespace(node: Node) -> str:
    """Empty for whatever is no op, such as a Python function."""
    return str(getattr(node.target, "namespace", ""))


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_view(node: Node) -> bool:
    if not node.all_input_nodes:  # such as the conjugate of a Python scalar
        return False
    if is_getitem(node):
        return is_view(node.all_input_nodes[0])
    name = op_name(node)
    return name == "_unsafe_view" or (bool(name) and getattr(node.target, "is_view", False))


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_elementwise(node: Node) -> bool:
    name = op_name(node)
    if not name or is_mutation(node) or is_seeded(node.target):
        return False
    return name in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Known to give the same result each time, with no other effect."""
    name = op_name(node)
    return (
        is_elementwise(node)
        or is_view(node)
        or any(name in group for group in (MATMULS, REDUCTIONS, MOVES, _NORMALIZATIONS))
    )


def is_attention(node: Node) -> bool:
    """Forward or backward, torch's own or, going by its name, a custom one."""
    if not isinstance(node.target, torch._ops.OperatorBase):
        return False
    name = str(node.target).lower()
    return "attention" in name or "attn" in name


def is_library_kernel(node: Node) -> bool:
    """Inductor calls it with whole tensors in memory, and fuses nothing into it."""
    if is_getitem(node):
        return is_library_kernel(node.all_input_nodes[0])
    name = op_name(node)
    is_custom = namespace(node) not in ("", "aten", "prims")
    return is_custom or is_attention(node) or name in MATMULS or name in _LIBRARY_KERNELS


def is_loop(node: Node) -> bool:
    return str(node.target) == "compat.chunk_loop.default"


def is_broadcast(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return any(
        hint(size) > 1 and hint(step) == 0 for size, step in zip(value.shape, value.stride(), strict=True)
    )


def maker_name(node: Node) -> str:
    source = node.all_input_nodes[0] if is_getitem(node) else node
    return op_name(source) or str(source.target)


def outputs(graph: Graph, count: int | None = None) -> list[Node]:
    """Of the first `count` places. A forward or joint graph begins with what its caller gets."""
    return [value for value in graph.find_nodes(op="output")[0].args[0][:count] if isinstance(value, Node)]


def operands(node: Node) -> list[Node]:
    """The input nodes in the order of the arguments, repeats included."""
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def tensors(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def hint(size: Any) -> int:
    """The size in the call being compiled, read without a guard; 0 if it depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def shape(node: Node) -> tuple[int, ...]:
    """Of the node's first tensor."""
    return next((tuple(map(hint, tensor.shape)) for tensor in tensors(node)), ())


def nbytes(node: Node) -> int:
    return sum(math.prod(map(hint, tensor.shape)) * tensor.dtype.itemsize for tensor in tensors(node))


def is_float(node: Node) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors(node))


def is_symbolic(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt) or any(
        isinstance(size, torch.SymInt) for tensor in tensors(node) for size in tensor.shape
    )


def has_unknown_size(node: Node) -> bool:
    sizes = [size for tensor in tensors(node) for size in tensor.shape]
    return any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)
