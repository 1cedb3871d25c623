"""Cut a forward or backward graph into stretches that can each run as one loop over chunks.

Every node ends up as one of three kinds:

- whole: it runs once, outside the loops;
- pinned: it runs in exactly one loop, being a matmul, a sum over tokens or downstream of one;
- floating: a view, or cheap to make from whole values, so it runs wherever it is needed.

Whole and pinned nodes get a slot. Odd slots are loops, and even ones are what runs between them.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import Graph, Node

from compat.long_context import ops
from compat.long_context.axes import Axis, Split
from compat.long_context.loop_program import can_encode
from compat.long_context.tokens import token_split


class Schedule:
    def __init__(self, graph: Graph, tokens: int) -> None:
        self.nodes = list(graph.nodes)
        self.splits: dict[Node, Split] = {}
        for node in self.nodes:
            if ops.is_getitem(node):
                if parent := self.splits.get(node.all_input_nodes[0]):
                    self.splits[node] = Split(parent.result, (parent.result,))
            elif (split := token_split(node, tokens)) and can_encode(node):
                self.splits[node] = split
        self.pinned: set[Node] = set()
        self.slots: dict[Node, int] = {}
        # Results that some user needs in one piece.
        self.needed_whole = {
            ops.base_of(source)
            for node in self.nodes
            for source, axis in self.reads(node)
            if not self.flows(source, axis)
        }
        self._pin()
        self._place()
        self._sink()
        self._part_rebuilds_from_gradients()

    def reads(self, node: Node) -> list[tuple[Node, Axis | None]]:
        """Each operand, and the axis along which the node takes chunks of it."""
        sources = ops.operands(node)
        axes = self.splits[node].operands if node in self.splits else [None] * len(sources)
        return list(zip(sources, axes, strict=True))

    def flows(self, source: Node, axis: Axis | None) -> bool:
        """Whether `source` can be made chunk by chunk in the way that its user takes it."""
        return axis is not None and source in self.splits and self.splits[source].result == axis

    def _pin(self) -> None:
        downstream: set[Node] = set()
        # The large whole values that a floating node keeps alive. Two of them cost more than its own result.
        held: dict[Node, set[Node]] = {}
        for node in self.nodes:
            if node not in self.splits:
                continue
            flowing = [source for source, axis in self.reads(node) if self.flows(source, axis)]
            sliced = {
                ops.base_of(source) for source, axis in self.reads(node) if axis and source not in flowing
            }
            holds = sliced.union(*(held.get(source, ()) for source in flowing))
            large = {value for value in holds if 2 * ops.nbytes(value) > ops.nbytes(node)}
            if ops.is_view(node):
                downstream.update([node] if downstream.intersection(flowing) else [])
                held[node] = holds
            elif (
                ops.op_name(node) in ops.MATMULS
                or not self.splits[node].result
                or downstream.intersection(flowing)
            ):
                downstream.add(node)
                self.pinned.add(node)
            elif node in self.needed_whole or (ops.is_getitem(node) and not flowing):
                del self.splits[node]
            elif len(large) > 1 and not ops.is_getitem(node):
                downstream.add(node)
                self.pinned.add(node)
            else:
                held[node] = large

    def is_floating(self, node: Node) -> bool:
        return node in self.splits and node not in self.pinned

    def placed_sources(self, node: Node) -> Iterator[tuple[Node, bool]]:
        """The whole and pinned nodes behind the operands, and whether each flows in chunk by chunk."""
        pending = [(source, self.flows(source, axis)) for source, axis in self.reads(node)]
        seen = set(pending)
        while pending:
            source, flowing = pending.pop()
            if not self.is_floating(source):
                yield source, flowing
                continue
            for behind, axis in self.reads(source):
                if (step := (behind, flowing and self.flows(behind, axis))) not in seen:
                    seen.add(step)
                    pending.append(step)

    def _place(self) -> None:
        loop, last_effect = 1, 0
        for node in self.nodes:
            if self.is_floating(node):
                continue
            sources = list(self.placed_sources(node))
            earliest = max(
                (self.slots[s] + (s in self.pinned and not flowing) for s, flowing in sources), default=0
            )
            if ops.is_getitem(node) and (parent := node.all_input_nodes[0]) in self.slots:
                self.slots[node] = self.slots[
                    parent
                ]  # a tuple cannot leave a loop, so its items stay with it
                continue
            if node in self.pinned:
                loop += 2 * (earliest > loop)
                self.slots[node] = loop
                continue
            # Random ops, collectives and unknown ops keep their order.
            has_effect = node.op != "placeholder" and not (ops.is_pure(node) or ops.is_getitem(node))
            earliest = max(earliest, last_effect * has_effect)
            ends_stretch = (
                node.op == "output"
                or ops.is_mutation(node)
                or ops.is_attention(node)
                or any(self.slots[s] == loop and self.splits[s].result for s, _ in sources)
            )
            self.slots[node] = loop + 1 if ends_stretch or earliest >= loop else loop - 1
            last_effect = self.slots[node] if has_effect else last_effect
            loop += 2 * ends_stretch

    def _sink(self) -> None:
        """Move a value to the later loop that uses it, where that leaves less to carry between the two."""
        users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.slots:
            for source, _ in self.placed_sources(node):
                users[source].append(node)
        for node in reversed(self.nodes):
            if node not in self.pinned or node in self.needed_whole or not self.splits[node].result:
                continue
            target = min((self.slots[user] for user in users[node]), default=0)
            if target <= self.slots[node] or target % 2 == 0 or ops.is_getitem(node):
                continue
            carried = {
                source
                for source, flowing in self.placed_sources(node)
                if (flowing or any(ops.base_of(s) is source and axis for s, axis in self.reads(node)))
                and all(self.slots[user] < target for user in users[source])
            }
            if sum(map(ops.nbytes, carried)) < ops.nbytes(node):
                self.slots[node] = target

    def _part_rebuilds_from_gradients(self) -> None:
        """Rebuild the next attention's operands in a later loop, when the last one's gradients are freed."""
        gradients: set[Node] = set()
        last_gradient: dict[int, int] = {}
        for index, node in enumerate(self.nodes):
            if ops.is_tangent(node) or not gradients.isdisjoint(node.all_input_nodes):
                gradients.add(node)
                if node in self.pinned:
                    last_gradient[self.slots[node]] = index
        self.rebuilds = {
            node
            for index, node in enumerate(self.nodes)
            if node in self.pinned
            and not ops.is_getitem(node)
            and index > last_gradient.get(self.slots[node], -1)
        }
        self.rebuilds.update(
            node for node in self.pinned if ops.is_getitem(node) and node.all_input_nodes[0] in self.rebuilds
        )

    def steps(self) -> list[list[Node]]:
        """The whole and pinned nodes in running order. Each list is one loop, or what lies between two."""
        grouped: dict[tuple[int, bool], list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node in self.slots:
                grouped[self.slots[node], node in self.rebuilds].append(node)
        return [grouped[key] for key in sorted(grouped)]
