"""Keep dropout's masks for the backward as one bit an entry.

A seed would be smaller, but nothing promises that two of Inductor's kernels draw the same numbers from it.
"""

import functools

import torch
from torch.fx import GraphModule, Node

from compat._graph import exact, hints, ops, read, write
from compat._graph.rules import Kind

aten, prims = torch.ops.aten, torch.ops.prims
_BITS = 8


def is_dropout_mask(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.dtype != torch.bool or ops.is_view(node):
        return False
    return any(ops.kind(ops.base_of(source)) is Kind.RANDOM for source in node.all_input_nodes)


def _can_pack(mask: Node) -> bool:
    """It is unpacked in row-major order, and a view of it may depend on its strides."""
    shape, steps = exact.shape(mask), exact.strides(mask.meta["val"])
    is_row_major = all(
        size == 1 or steps[dim] == exact.product(shape[dim + 1 :]) for dim, size in enumerate(shape)
    )
    has_bytes = len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] % _BITS == 0
    return has_bytes and is_row_major and hints.nbytes(mask) > 0


def _sizes_of(node: Node) -> list[int | Node]:
    sizes = enumerate(exact.shape(node))
    return [
        n if isinstance(n, int) else write.call(node.graph, aten.sym_size.int, node, dim) for dim, n in sizes
    ]


def _bit_values(beside: Node) -> Node:
    """1, 2, 4 and so on, as a column. Each eighth of a row gets a bit, so kernels read both in order."""
    call, device = functools.partial(write.call, beside.graph), beside.meta["val"].device
    places = call(
        prims.iota.default, _BITS, start=0, step=1, dtype=torch.int32, device=device, requires_grad=False
    )
    ones = call(aten.full.default, [_BITS], 1, dtype=torch.int32, device=device)
    return call(aten.unsqueeze.default, call(aten.bitwise_left_shift.Tensor, ones, places), 1)


def _pack(mask: Node) -> Node:
    call = functools.partial(write.call, mask.graph)
    *rows, width = _sizes_of(mask)
    eighths = call(aten.view.default, mask, [*rows, _BITS, width // _BITS])  # type: ignore[operator]
    bits = call(
        aten.mul.Tensor, call(prims.convert_element_type.default, eighths, torch.int32), _bit_values(mask)
    )
    return call(prims.convert_element_type.default, call(aten.sum.dim_IntList, bits, [-2]), torch.uint8)


def _unpack(packed: Node) -> Node:
    call = functools.partial(write.call, packed.graph)
    *rows, width = _sizes_of(packed)
    row = call(aten.unsqueeze.default, call(prims.convert_element_type.default, packed, torch.int32), -2)
    eighths = call(aten.ne.Scalar, call(aten.bitwise_and.Tensor, row, _bit_values(packed)), 0)
    return call(aten.view.default, eighths, [*rows, width * _BITS])  # type: ignore[operator]


def pack_saved_masks(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """Edits both graphs, which nothing else has seen yet."""
    (output,) = forward.graph.find_nodes(op="output")
    returned, order = list(output.args[0]), list(backward.graph.nodes)
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    masks = [node for node in read.outputs(forward.graph) if node.name in inputs and is_dropout_mask(node)]
    masks = [node for node in masks if _can_pack(node) and node not in returned[:result_count]]
    position = {node: index for index, node in enumerate(order)}
    for mask in masks:
        with forward.graph.inserting_before(_after(mask)):
            packed = _pack(mask)
        returned[returned.index(mask)] = packed
        # Torch pairs a saved value with the backward's input by name.
        received, mask.name, packed.name = inputs[mask.name], packed.name, mask.name
        readers = list(received.users)
        received.meta = {"val": packed.meta["val"]}
        with backward.graph.inserting_before(min(readers, key=position.__getitem__)):
            unpacked = _unpack(received)
        for reader in readers:
            reader.replace_input_with(received, unpacked)
    if masks:
        output.args = (type(output.args[0])(returned),)
        forward.recompile()
        backward.recompile()


def _after(mask: Node) -> Node:
    """The next node that is no item of a tuple: those stay with their op."""
    node = mask.next
    while read.is_getitem(node):
        node = node.next
    return node
