"""Which nodes of a forward or backward graph run on chunks, and how chunks pass between them.

Every node is one of three kinds:

- whole: it runs once, outside the loops;
- pinned: it runs in exactly one loop, being a matmul, a sum over tokens, a ranking or downstream of one;
- floating: a view, or cheap to make from whole values, so it runs wherever it is needed.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.fx import Graph, Node

from compat._graph import exact, hints, ops, read
from compat._graph.axes import Axis, Split
from compat._graph.rules import Kind, rule_of
from compat.long_context._analysis.tokens import token_split
from compat.long_context._chunk.symbols import Symbols

# A loop computes the tokens that a slice lacks too, and drops them. A matmul may waste this share so.
_MOST_WASTE = 1 / 16


class Read(NamedTuple):
    source: Node
    # Along which the reader takes chunks of it.
    axis: Axis | None


def _is_worthwhile(node: Node, split: Split, length: int) -> bool:
    missing = max(axis.missing for axis in (split.result, *split.operands) if axis)
    if ops.is_matmul(node):
        return missing <= _MOST_WASTE * length
    # Random numbers are drawn whole, and fused with their reader they take no memory.
    return missing < length - 1 and all(ops.kind(source) is not Kind.RANDOM for source in read.operands(node))


def _drops_integers(node: Node, split: Split) -> bool:
    """The body computes on the dropped tokens too, and theirs may be no valid index or divisor."""
    return split.cut is not None and split.cut.part is None and not read.is_float(node)


def _fits(node: Node, split: Split, tokens: exact.Size) -> bool:
    axes = zip([node, *read.operands(node)], [split.result, *split.operands], strict=True)
    return all(axis is None or axis.fits(value, tokens) for value, axis in axes)


class Flow:
    def __init__(self, graph: Graph, axes: Mapping[Node, Axis], symbols: Symbols, length: int) -> None:
        self.symbols = symbols
        self.nodes = [node for node in graph.nodes if not symbols.is_derived(node)]
        self.splits: dict[Node, Split] = {}
        for node in self.nodes:
            if read.is_getitem(node):
                if parent := self.splits.get(node.all_input_nodes[0]):
                    self.splits[node] = Split(parent.result, (parent.result,))
            elif (
                (split := token_split(node, axes))
                and _is_worthwhile(node, split, length)
                and not _drops_integers(node, split)
                and _fits(node, split, symbols.tokens)
                and symbols.can_describe(node)
            ):
                self.splits[node] = split
        self.pinned: set[Node] = set()
        # Results that some user needs in one piece.
        self.needed_whole = {
            ops.base_of(each.source)
            for node in self.nodes
            for each in self.reads(node)
            if not self.flows(each)
        }
        self._pin()

    def reads(self, node: Node) -> list[Read]:
        if split := self.splits.get(node):
            return [Read(*pair) for pair in zip(read.operands(node), split.operands, strict=True)]
        return [Read(source, None) for source in node.all_input_nodes if not self.symbols.is_derived(source)]

    def flows(self, each: Read) -> bool:
        """Whether the source can be made chunk by chunk in the way that its reader takes it."""
        split = self.splits.get(each.source)
        return each.axis is not None and split is not None and split.result == each.axis

    def is_floating(self, node: Node) -> bool:
        return node in self.splits and node not in self.pinned

    def _pin(self) -> None:
        downstream: set[Node] = set()
        # The large whole values that a floating node keeps alive. Two of them cost more than its own result.
        held: dict[Node, set[Node]] = {}
        for node in list(self.splits):
            reads = self.reads(node)
            flowing = [each.source for each in reads if self.flows(each)]
            sliced = {ops.base_of(source) for source, axis in reads if axis and source not in flowing}
            holds = sliced.union(*(held.get(source, ()) for source in flowing))
            large = {value for value in holds if 2 * hints.nbytes(value) > hints.nbytes(node)}
            follows_pinned = not downstream.isdisjoint(flowing)
            if ops.is_view(node):
                downstream.update([node] if follows_pinned else [])
                held[node] = holds
            elif ops.is_matmul(node) or not self.splits[node].result or follows_pinned or rule_of(node).ranks:
                downstream.add(node)
                self.pinned.add(node)
            elif node in self.needed_whole or (read.is_getitem(node) and not flowing):
                del self.splits[node]
            elif len(large) > 1 and not read.is_getitem(node):
                downstream.add(node)
                self.pinned.add(node)
            else:
                held[node] = large

    def placed_sources(self, node: Node) -> Iterator[tuple[Node, bool]]:
        """The whole and pinned nodes behind the operands, and whether each flows in chunk by chunk."""
        pending = [(each.source, self.flows(each)) for each in self.reads(node)]
        seen = set(pending)
        while pending:
            source, flowing = pending.pop()
            if not self.is_floating(source):
                yield source, flowing
                continue
            for each in self.reads(source):
                if (step := (each.source, flowing and self.flows(each))) not in seen:
                    seen.add(step)
                    pending.append(step)
