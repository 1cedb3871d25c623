"""Carry the axis of the tokens from an op's operands to its result, or back."""

from typing import NamedTuple

from torch.fx import Node

from compat._graph import exact, hints, read
from compat._graph.exact import Size
from compat._graph.rules import rule_of
from compat._graph.signatures import Cut, Labels, Signature


class Axis(NamedTuple):
    """Where the tokens are: dimension `dim` has `outer * tokens * inner` entries, in that order.

    A slice of the sequence lacks its first `lead` and its last `trail` tokens.
    """

    dim: int
    outer: Size = 1
    inner: Size = 1
    lead: int = 0
    trail: int = 0

    @property
    def missing(self) -> int:
        return self.lead + self.trail

    def fits(self, node: Node, tokens: Size) -> bool:
        entries = exact.product([self.outer, tokens - self.missing, self.inner])
        return exact.shape(node)[self.dim : self.dim + 1] == (entries,)


class Split(NamedTuple):
    """One way to run an op on chunks. An operand with no axis is read whole; a result with none is a sum."""

    result: Axis | None
    operands: tuple[Axis | None, ...]
    # Set if the op adds or drops tokens.
    cut: Cut | None = None


def _signature(node: Node) -> Signature | None:
    if read.is_getitem(node):
        # The ops that return several tensors keep the axis in the same place in each.
        labels: Labels = [*range(read.rank(node))]
        return Signature(labels, [labels]) if _signature(node.all_input_nodes[0]) else None
    signature = rule_of(node).signature
    return signature(node) if signature else None


def _reshaped(axis: Axis, old: tuple[Size, ...], new: tuple[Size, ...]) -> Axis | None:
    """The tokens keep their place in row-major order. None if the new shape cuts through them."""
    before = exact.product([*old[: axis.dim], axis.outer])
    after = exact.product([axis.inner, *old[axis.dim + 1 :]])
    for dim in range(len(new)):
        outer = exact.quotient(before, exact.product(new[:dim]))
        inner = exact.quotient(after, exact.product(new[dim + 1 :]))
        if outer is not None and inner is not None:
            return axis._replace(dim=dim, outer=outer, inner=inner)
    return None


def _split_reshape(node: Node, axis: Axis, operand: int | None) -> Split | None:
    old, new = exact.shape(read.operands(node)[0]), exact.shape(node)
    if operand is None:
        source = _reshaped(axis, new, old)
        return source and Split(axis, (source,))
    result = _reshaped(axis, old, new)
    return result and Split(result, (axis,))


def _split_cut(node: Node, cut: Cut, axis: Axis, operand: int | None) -> Split | None:
    """A token keeps its place in the sequence, so ops between two different slices do not run on chunks."""
    if (cut.lead or cut.trail) and (axis.outer, axis.inner) != (1, 1):
        return None
    if operand == cut.part:
        whole, part = axis._replace(lead=axis.lead - cut.lead, trail=axis.trail - cut.trail), axis
    else:
        whole, part = axis, axis._replace(lead=axis.lead + cut.lead, trail=axis.trail + cut.trail)
    if min(whole.lead, whole.trail) < 0:
        return None
    sources = tuple(part if place == cut.part else whole for place in range(len(read.operands(node))))
    return Split(part if cut.part is None else whole, sources, cut)


def split_along(node: Node, axis: Axis, operand: int | None = None) -> Split | None:
    """How to run `node` on chunks, given the axis of its result or of one operand. None if it cannot be."""
    if node.op != "call_function" or not hints.nbytes(node):
        return None
    rule = rule_of(node)
    if rule.reshapes:
        return _split_reshape(node, axis, operand)
    if rule.cut and (cut := rule.cut(node)) and cut.dim == axis.dim:
        return _split_cut(node, cut, axis, operand)
    if (signature := _signature(node)) is None:
        return None
    label = (signature.result if operand is None else signature.operands[operand])[axis.dim]
    if label is None:
        return None
    result, *sources = (
        axis._replace(dim=labels.index(label)) if label in labels else None
        for labels in (signature.result, *signature.operands)
    )
    return Split(result, tuple(sources))
