"""Find the zeros that Inductor appends to a matmul's operands for alignment, and cuts from its result."""

from torch.fx import Node

from compat._graph import exact, read


def _before_padding(node: Node) -> Node | None:
    name = read.op_name(node)
    if name == "constant_pad_nd":
        amounts = read.argument(node, "pad")
        appends = all(isinstance(count, int) and count >= 0 for count in amounts) and not any(amounts[::2])
        return read.operands(node)[0] if appends and read.argument(node, "value") == 0 else None
    if name == "cat" and len(parts := read.operands(node)) == 2:
        source, tail = parts
        is_zero = read.op_name(tail) == "full" and read.argument(tail, "fill_value") == 0
        return source if is_zero and source.meta["val"].dtype == node.meta["val"].dtype else None
    return None


def unpadded(operand: Node) -> Node:
    while (source := _before_padding(operand)) and read.rank(source) == read.rank(operand):
        operand = source
    return operand


def _is_trimmed_end(node: Node) -> bool:
    return (
        read.op_name(node) == "slice"
        and not read.argument(node, "start")
        and read.argument(node, "step") == 1
    )


def trimmed(product: Node, shape: tuple[exact.Size, ...]) -> Node | None:
    """The product cut back to `shape`, if that is all that the graph reads of it."""
    while exact.shape(product) != shape:
        if len(product.users) != 1 or not _is_trimmed_end(product := next(iter(product.users))):
            return None
    return product
