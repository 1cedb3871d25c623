"""Give a backward graph the old values of the inputs that its forward overwrites.

In a joint graph an input always stands for its value at the call, and a `copy_` at the end writes the new
one.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from compat._graph import hints, ops, read, write

aten = torch.ops.aten
_READ_NO_VALUES = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"}


def _forward_writes(graph: Graph) -> dict[Node, Node]:
    """Each input that the forward overwrites, with the node that does it."""
    writes: dict[Node, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target = node.args[0]
        # Traced FSDP2 swaps and refills a weight's storage, and its backward is meant to see that.
        is_plain = all(user.target is node.target for user in target.users if _overwrites(user, target))
        in_backward = node.meta.get("partitioner_tag") == "must_be_in_backward"
        if target.op == "placeholder" and not read.is_tangent(target) and is_plain and not in_backward:
            writes.setdefault(target, node)
    return writes


def _overwrites(node: Node, value: Node) -> bool:
    return read.is_mutation(node) and node.args[:1] == (value,)


def _views_down_to(node: Node) -> list[Node]:
    return [*_views_down_to(node.all_input_nodes[0]), node] if ops.is_view(node) else [node]


class _Repair:
    def __init__(self, graph: Graph, saved: Sequence[Node], result_count: int) -> None:
        self.graph, self.saved = graph, list(saved)
        self.writes = _forward_writes(graph)
        (self.output,) = graph.find_nodes(op="output")
        self.result_count = result_count
        self.arguments_before: dict[Node, tuple[Any, Any]] = {}
        self.twins: dict[tuple[Node, Node], Node] = {}

    def repeated_writes(self) -> set[Node]:
        """The inputs that the backward would update again. Before 2.9, it does if it has the operands."""
        return {
            value
            for value, node in self.writes.items()
            if node.meta.get("partitioner_tag") != "must_be_in_forward"
            and value in self.saved
            and all(source.op != "placeholder" for source in read.ancestors([node], stop_at=self.saved))
        }

    def _backward(self) -> set[Node]:
        gradients = [node for node in self.output.args[0][self.result_count :] if isinstance(node, Node)]
        effects = [n for n in self.graph.nodes if n.meta.get("partitioner_tag") == "must_be_in_backward"]
        return read.ancestors([*gradients, *effects], stop_at=self.saved)

    def stale_reads(self) -> list[tuple[Node, Node]]:
        """Each reader in the backward, with the input or the view of it that it would get overwritten."""
        backward, repeated = self._backward(), self.repeated_writes()
        return [
            (node, source)
            for node in self.graph.nodes
            if node in backward and not ops.is_view(node)
            for source in node.all_input_nodes
            if (value := ops.base_of(source)) in self.writes and not _overwrites(node, source)
            if value in repeated or read.op_name(node) not in _READ_NO_VALUES
        ]

    def mend(self, reads: Sequence[tuple[Node, Node]]) -> None:
        """For each input, save what its readers made of it, or copies if those are smaller."""
        forward = read.ancestors([*read.outputs(self.graph, self.result_count), *self.writes.values()])
        for value in self.writes:
            own = [(reader, source) for reader, source in reads if ops.base_of(source) is value]
            parts = {source: self._smallest_part(source) for _, source in own}
            readers = list(dict.fromkeys(reader for reader, _ in own))
            can_save = all(node in forward and _can_be_saved(node) for node in readers)
            if can_save and sum(map(hints.nbytes, readers)) <= sum(map(hints.nbytes, set(parts.values()))):
                self.saved += readers
                continue
            for reader, source in own:
                self._read_from_copy(reader, source, parts[source])
        needed = {source for node in self._backward() for source in node.all_input_nodes}
        self.saved = [node for node in dict.fromkeys(self.saved) if node in needed or node not in self.writes]

    def _smallest_part(self, source: Node) -> Node:
        """Which to copy, of the input and the views that lead from it to `source`."""
        chain = _views_down_to(source)
        # `as_strided` counts in the storage of its operand, which a copy would lay out anew.
        start = max((i for i, node in enumerate(chain) if read.op_name(node) == "as_strided"), default=0)
        candidates = [
            node
            for node in chain[start:]
            if isinstance(node.meta["val"], torch.Tensor)
            and node < self.writes[chain[0]]
            and not hints.is_broadcast(node)
            and not hints.has_unknown_size(node)
            and not any(map(read.is_tangent, read.ancestors([node])))
        ]
        return min(candidates, key=hints.nbytes, default=chain[start])

    def _read_from_copy(self, reader: Node, source: Node, part: Node) -> None:
        chain = _views_down_to(source)
        chain = chain[chain.index(part) :]
        twins = [self._twin(node, part) for node in chain]
        self.saved += [t for node, t in zip(chain, twins, strict=True) if node in self.saved] or twins[:1]
        self.arguments_before.setdefault(reader, (reader.args, reader.kwargs))
        reader.replace_input_with(source, twins[-1])

    def _twin(self, node: Node, part: Node) -> Node:
        """The copy of `part`, or the same view of it that `node` is of the original."""
        if (node, part) not in self.twins:
            place = self.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with self.graph.inserting_after(place):
                if node is part:
                    twin = write.call(self.graph, aten.clone.default, node)
                else:
                    args, kwargs = map_arg((node.args, node.kwargs), lambda n: self.twins.get((n, part), n))
                    twin = write.call(self.graph, node.target, *args, **kwargs)
            self.twins[node, part] = twin
        return self.twins[node, part]

    def undo(self) -> None:
        for node, (args, kwargs) in self.arguments_before.items():
            node.args, node.kwargs = args, kwargs
        for twin in reversed(self.twins.values()):
            self.graph.erase_node(twin)


def _can_be_saved(node: Node) -> bool:
    # In a checkpointed region torch expects to find each random op in both graphs.
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and "recompute" not in node.meta and not hints.has_unknown_size(node)


@contextlib.contextmanager
def old_values_kept(graph: Graph, saved: Collection[Node], result_count: int) -> Iterator[list[Node] | None]:
    """What to save instead, or None if `saved` will do. The graph is restored, for another partition."""
    repair = _Repair(graph, list(saved), result_count)
    reads = repair.stale_reads() if repair.writes else []
    if not reads and not repair.repeated_writes():
        yield None
        return
    try:
        repair.mend(reads)
        yield repair.saved
    finally:
        repair.undo()
