"""How ops line up the dimensions of their operands and their result. The table in `rules` names these."""

from collections.abc import Hashable
from typing import NamedTuple

from torch.fx import Node

from compat._graph import exact
from compat._graph.read import argument, operands, rank

# As in einsum, dimensions with one label run together. None marks one that cannot be split, and a label
# that the result lacks is summed over.
Labels = list[Hashable | None]


class Signature(NamedTuple):
    result: Labels
    operands: list[Labels]


class Cut(NamedTuple):
    """Along `dim`, one of an op's tensors lacks the others' first `lead` and last `trail` places."""

    dim: int
    lead: int
    trail: int
    # Which operand that is, or None for the result.
    part: int | None
    # The result where the part is missing: an operand's node, or a number.
    filler: Node | float = 0


def _dim(node: Node, dims: int) -> int:
    return int(argument(node, "dim") or 0) % max(dims, 1)


def _broadcast_labels(operand: Node, node: Node) -> Labels:
    sizes, extra = exact.shape(node), rank(node) - rank(operand)
    return [dim if size == sizes[dim] else None for dim, size in enumerate(exact.shape(operand), extra)]


def _is_plain_broadcast(operand: Node, node: Node) -> bool:
    """Two expressions may be equal by a guard alone. Such a dimension is neither shared nor broadcast."""
    sizes = zip(reversed(exact.shape(operand)), reversed(exact.shape(node)), strict=False)
    return all(own in (1, size) for own, size in sizes)


def broadcast(node: Node) -> Signature | None:
    if not all(_is_plain_broadcast(operand, node) for operand in operands(node)):
        return None
    return Signature([*range(rank(node))], [_broadcast_labels(operand, node) for operand in operands(node)])


def _all_but(node: Node, fixed: set[int]) -> Signature | None:
    """For ops that work along some dimensions and keep the others as they are."""
    sizes = exact.shape(node)
    # `cat` accepts an empty 1-D tensor beside those of any rank.
    shapes = [None if exact.shape(operand) == (0,) else exact.shape(operand) for operand in operands(node)]
    if any(other is not None and len(other) != len(sizes) for other in shapes):
        return None
    labels: Labels = [
        dim if dim not in fixed and all(other is None or other[dim] == size for other in shapes) else None
        for dim, size in enumerate(sizes)
    ]
    return Signature(labels, [[None] if other is None else labels for other in shapes])


def along_dim(node: Node) -> Signature | None:
    return _all_but(node, {_dim(node, rank(node))})


def along_dims(node: Node) -> Signature | None:
    return _all_but(node, {dim % max(rank(node), 1) for dim in argument(node, "dims")})


def _padding(node: Node) -> dict[int, tuple[int, int]]:
    amounts = argument(node, "pad")
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    return {rank(node) - 1 - index: pair for index, pair in enumerate(pairs) if pair != (0, 0)}


def pad(node: Node) -> Signature | None:
    return _all_but(node, set(_padding(node)))


def pad_cut(node: Node) -> Cut | None:
    match list(_padding(node).items()), argument(node, "value"):
        case [(dim, (int(lead), int(trail)))], (int() | float()) as value if min(lead, trail) >= 0:
            return Cut(dim, lead, trail, 0, value)
    return None


def _slice_cut(node: Node, whole: Node, part: Node) -> Cut | None:
    dim, start = _dim(node, rank(node)), argument(node, "start") or 0
    size, kept = exact.shape(whole)[dim], exact.shape(part)[dim]
    if argument(node, "step") != 1 or not isinstance(start, int):
        return None
    lead, missing = exact.normalized(size + start if start < 0 else start), exact.normalized(size - kept)
    if not isinstance(lead, int) or not isinstance(missing, int) or not 0 <= lead <= missing:
        return None
    return Cut(dim, lead, missing - lead, None)


def slice_cut(node: Node) -> Cut | None:
    return _slice_cut(node, operands(node)[0], node)


def slice_backward_cut(node: Node) -> Cut | None:
    cut = _slice_cut(node, node, operands(node)[0])
    return cut and cut._replace(part=0)


def slice_scatter_cut(node: Node) -> Cut | None:
    base, source = operands(node)
    if rank(source) != rank(base) or source.meta["val"].dtype != base.meta["val"].dtype:
        return None
    cut = _slice_cut(node, base, source)
    return cut and cut._replace(part=1, filler=base)


def permute(node: Node) -> Signature:
    return Signature([dim % rank(node) for dim in argument(node, "dims")], [[*range(rank(node))]])


def transpose(node: Node) -> Signature:
    order: Labels = [*range(rank(node))]
    if order:
        first, second = argument(node, "dim0", 0), argument(node, "dim1", -1)
        order[first], order[second] = order[second], order[first]
    return Signature(order, [[*range(rank(node))]])


def select(node: Node) -> Signature:
    kept: Labels = [*range(rank(node))]
    dim = _dim(node, len(kept) + 1)
    return Signature(kept, [[*kept[:dim], None, *kept[dim:]]])


def reduced_dims(node: Node) -> set[int]:
    count, dims = rank(operands(node)[0]), argument(node, "dim")
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % max(count, 1) for dim in dims or range(count)}


def reduction(node: Node) -> Signature:
    count, reduced = rank(operands(node)[0]), reduced_dims(node)
    kept: Labels = [None if dim in reduced else dim for dim in range(count)]
    return Signature(kept if rank(node) == count else [dim for dim in kept if dim is not None], [kept])


def total(node: Node) -> Signature:
    return Signature(reduction(node).result, [[*range(rank(operands(node)[0]))]])


def layer_norm(node: Node) -> Signature:
    normalized = len(argument(node, "normalized_shape"))
    labels: Labels = [*range(rank(node) - normalized), *[None] * normalized]
    return Signature(labels, [labels] + [labels[-normalized:]] * (len(operands(node)) - 1))


def mm(node: Node) -> Signature:
    return Signature(["m", "n"], [["m", "k"], ["k", "n"]])


def bmm(node: Node) -> Signature:
    return Signature(["b", "m", "n"], [["b", "m", "k"], ["b", "k", "n"]])


def addmm(node: Node) -> Signature | None:
    bias = operands(node)[0]
    if not _is_plain_broadcast(bias, node):
        return None
    # The inner dimension cannot be split, or each chunk would add the bias.
    return Signature([0, 1], [_broadcast_labels(bias, node), [0, None], [None, 1]])


def scaled_mm(node: Node) -> Signature | None:
    """With a scale for each tensor or for each row. Those for blocks have the kernel's own layout."""
    scales, has_bias = operands(node)[2:4], argument(node, "bias") is not None
    if argument(node, "scale_result") is not None:
        return None
    rows, columns = exact.shape(node)
    labels: list[Labels] = []
    for scale, label, by_row in zip(scales, ["m", None], [(rows, 1), (1, columns)], strict=True):
        if exact.product(exact.shape(scale)) == 1:
            labels.append([None] * rank(scale))
        elif exact.shape(scale) == by_row:
            labels.append([label, None])
        else:
            return None
    # Partial results are rounded, which 8 bits cannot bear.
    inner = None if has_bias or node.meta["val"].dtype.itemsize == 1 else "k"
    if has_bias:
        labels.append([None])
    return Signature(["m", None], [["m", inner], [inner, None], *labels])


def embedding(node: Node) -> Signature:
    indices: Labels = [*range(rank(node) - 1)]
    return Signature([*indices, None], [[None, None], indices])


def index(node: Node) -> Signature | None:
    """Rows of a table, picked by one tensor of integers."""
    table, *indices = operands(node)
    if (
        argument(node, "indices") != indices
        or len(indices) != 1
        or indices[0].meta["val"].dtype.itemsize == 1
    ):
        return None
    picked: Labels = [*range(rank(indices[0]))]
    return Signature([*picked, *[None] * (rank(table) - 1)], [[None] * rank(table), picked])


def of_each_row(node: Node) -> Signature:
    """Its other operands are read whole."""
    others: list[Labels] = [[None] * rank(operand) for operand in operands(node)[1:]]
    return Signature([0, None], [[0, None], *others])
