"""Undo Inductor's padding of a matmul's tokens, as it hides their axis. That of features stays."""

import functools

import torch
from torch.fx import Graph, Node

from compat._graph import exact, read, write
from compat.long_context._analysis.padding import trimmed, unpadded

aten = torch.ops.aten


def _has_tokens(size: exact.Size, tokens: exact.Size) -> bool:
    """All of them, or all but the last, as before a shifted loss."""
    return any(exact.quotient(size, exact.normalized(length)) for length in (tokens, tokens - 1))


def _unpad(product: Node, tokens: exact.Size) -> None:
    *bias, left, right = read.operands(product)
    plain_left, plain_right = unpadded(left), unpadded(right)
    (rows, inner), (other_inner, columns) = exact.shape(plain_left), exact.shape(plain_right)
    sizes, padded_sizes = (rows, inner, columns), (*exact.shape(left), exact.shape(right)[1])
    added = [exact.normalized(padded - size) for padded, size in zip(padded_sizes, sizes, strict=True)]
    more_rows, more_inner, more_columns = kept = [
        0 if _has_tokens(size, tokens) else count for size, count in zip(sizes, added, strict=True)
    ]
    if kept == added or inner != other_inner or not (result := trimmed(product, (rows, columns))):
        return
    if bias and (more_rows or more_columns != added[2] or read.rank(bias[0]) != 1):
        return
    call = functools.partial(write.call, product.graph)

    def pad(operand: Node, below: int, beside: int) -> Node:
        return (
            call(aten.constant_pad_nd.default, operand, [0, beside, 0, below]) if below or beside else operand
        )

    with product.graph.inserting_before(product):
        factors = pad(plain_left, more_rows, more_inner), pad(plain_right, more_inner, more_columns)
        new = call(product.target, *bias, *factors, **product.kwargs)
        for dim, count in enumerate((more_rows, more_columns)):
            new = call(aten.slice.Tensor, new, dim, 0, -count) if count else new
    result.replace_all_uses_with(new)
    new.name, result.name = result.name, new.name  # it may be saved, and torch pairs those by name
    _erase_unused(result)


def _erase_unused(node: Node) -> None:
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if source.op == "call_function" and not source.users and not source._erased:
            _erase_unused(source)


def unpad_tokens(graph: Graph, tokens: exact.Size) -> None:
    """Edits the graph."""
    for target in (aten.mm.default, aten.addmm.default):
        for product in graph.find_nodes(op="call_function", target=target):
            if any(unpadded(operand) is not operand for operand in read.operands(product)):
                _unpad(product, tokens)
