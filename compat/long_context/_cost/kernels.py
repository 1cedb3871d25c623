"""Which values of a graph get memory of their own, and which kernel writes each.

Inductor computes a cheap value inside each kernel that reads it. The limits here are its defaults.
"""

import enum
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from compat._engine.versions import torch_matches
from compat._graph import hints, ops, read, signatures
from compat._graph.rules import Kind as OpKind
from compat._graph.rules import rule_of

# These add no step to a kernel.
_FREE = ("clone", "full", "scalar_tensor")


class _Limits(NamedTuple):
    """Beyond which a value is stored."""

    loads: int = 8
    steps: int = 30
    # These two hold for a value with several readers.
    shared_loads: int = 4
    slow_ops: Collection[str] = ()


@functools.cache
def _limits(is_cpu: bool) -> _Limits:
    if not is_cpu:
        return _Limits()
    if torch_matches("<2.13"):
        return _Limits(slow_ops=("exp", "sigmoid"))
    return _Limits(12, 50, slow_ops=("exp", "log", "log10", "log1p", "log2", "sigmoid", "tanh"))


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    # A reduction over the last axes, which can share a loop with the pointwise work around it.
    ROW_REDUCTION = enum.auto()
    OTHER_REDUCTION = enum.auto()
    CALL = enum.auto()


@dataclass(eq=False)
class Kernel:
    node: Node
    kind: Kind
    # The elements that it loops over.
    extent: int
    writes: list[Node]
    reads: set[Node]
    # The reads that it does not take entry by entry: slices, lookups and the operands of calls.
    scattered_reads: set[Node]


@dataclass
class _Formula:
    """How a value is computed from stored ones. A load is a stored value and the view that reaches it."""

    loads: set[tuple[Node, Node | None]] = field(default_factory=set)
    steps: set[Node] = field(default_factory=set)

    @property
    def size(self) -> int:
        constants = {item for step in self.steps for item in step.args if isinstance(item, int | float)}
        return len(self.loads) + len(constants) + sum(read.op_name(step) not in _FREE for step in self.steps)


def _is_shifted(view: Node, base: Node) -> bool:
    return hints.numel(view) < hints.numel(base) and (
        2 * hints.numel(view) <= hints.numel(base) or hints.of(view.meta["val"].storage_offset()) > 0
    )


def _reduction_kind(node: Node) -> Kind:
    sizes, reduced = hints.shape(node.all_input_nodes[0]), signatures.reduced_dims(node)
    is_last = all(
        size == 1 or dim in reduced for dim, size in enumerate(sizes) if dim > min(reduced, default=0)
    )
    return Kind.ROW_REDUCTION if is_last and hints.numel(node) > 1 else Kind.OTHER_REDUCTION


def _is_inlined(node: Node) -> bool:
    if read.op_name(node) == "scatter":  # into a constant, as in the gradient of a cross-entropy
        return read.op_name(node.all_input_nodes[0]) == "full" and len(node.all_input_nodes) == 2
    return rule_of(node).is_inlined


def _joins_its_sum(node: Node) -> bool:
    """A product that becomes part of an `addmm`, and so waits for the other term, as with a tied head."""
    if read.op_name(node) != "mm" or len(node.users) != 1:
        return False
    (total,) = node.users
    products = [term for term in total.all_input_nodes if read.op_name(term) == "mm" and len(term.users) == 1]
    if read.op_name(total) != "add" or len(total.all_input_nodes) != 2 or node is not products[-1]:
        return False
    return read.tensors(node)[0].is_cpu or any(
        ops.kind(user) is not OpKind.ELEMENTWISE for user in total.users
    )


class _Lowering:
    def __init__(self, nodes: Sequence[Node], results: Collection[Node], fused: bool) -> None:
        self.kernels: list[Kernel] = []
        self._formulas: dict[Node, _Formula] = {}
        self._stored_views: set[Node] = set()
        members = set(nodes)
        for node in nodes:
            if node.op != "call_function" or read.is_getitem(node) or not read.tensors(node):
                continue
            writes = [user for user in node.users if read.is_getitem(user) and user in members] or [node]
            if ops.is_view(node):
                self._view(node, node in results)
            elif fused and _joins_its_sum(node):
                continue
            elif fused and (products := [term for term in node.all_input_nodes if _joins_its_sum(term)]):
                others = [term for term in node.all_input_nodes if term is not products[0]]
                self._call(node, [*products[0].all_input_nodes, *others], writes)
            elif fused and _is_inlined(node):
                self._formulas[node] = self._formula(node)
                self._store_if_costly(node, len(node.users))
                if node in results and len(node.users) > 1:
                    self._store(node)
            elif fused and ops.kind(node) is OpKind.REDUCTION:
                extent = hints.numel(node.all_input_nodes[0])
                self._emit(node, _reduction_kind(node), extent, writes, self._formula(node))
            elif fused and ops.kind(node) is OpKind.SCATTER:
                self._emit(node, Kind.OTHER_REDUCTION, -len(self.kernels), writes, self._formula(node))
            else:
                self._call(node, node.all_input_nodes, [] if read.is_mutation(node) else writes)
        for node in results:
            self._store(ops.base_of(node))

    def _call(self, node: Node, operands: list[Node], writes: list[Node]) -> None:
        reads = set(map(self._base, operands))
        for value in sorted(reads):
            self._store(value)
        self.kernels.append(Kernel(node, Kind.CALL, 0, writes, reads, reads))

    def _view(self, node: Node, is_result: bool) -> None:
        base = self._base(node)
        if is_result and len(node.users) > 1:
            self._store(base)
        self._store_if_costly(base, len(node.users))
        is_shared_operand = len(node.users) > 1 and any(read.op_name(user) == "mm" for user in node.users)
        if is_shared_operand and (formula := self._formulas.get(base)) and len(formula.loads) == 1:
            # Then the view is stored, and other readers of its base go on computing that.
            self._emit(node, Kind.POINTWISE, hints.numel(node), [node], formula)
            self._stored_views.add(node)

    def _base(self, node: Node) -> Node:
        while ops.is_view(node) and node not in self._stored_views:
            node = node.all_input_nodes[0]
        return node

    def _formula(self, node: Node) -> _Formula:
        formula = _Formula(steps={node})
        for position, source in enumerate(node.all_input_nodes):
            if not read.tensors(source):
                continue
            base = self._base(source)
            is_scattered = _is_shifted(source, base) or (not position and ops.kind(node) is OpKind.LOOKUP)
            inner = self._formulas.get(base) or _Formula({(base, None)})
            formula.loads |= {(value, source if is_scattered else via) for value, via in inner.loads}
            formula.steps |= inner.steps
        return formula

    def _store_if_costly(self, node: Node, users: int) -> None:
        if (formula := self._formulas.get(node)) is None:
            return
        limits = _limits(read.tensors(node)[0].is_cpu)
        is_slow = any(read.op_name(step) in limits.slow_ops for step in formula.steps)
        is_costly_to_repeat = users > 1 and (is_slow or len(formula.loads) > limits.shared_loads)
        if is_costly_to_repeat or len(formula.loads) > limits.loads or formula.size > limits.steps:
            self._store(node)

    def _store(self, node: Node) -> None:
        if formula := self._formulas.pop(node, None):
            self._emit(node, Kind.POINTWISE, hints.numel(node), [node], formula)

    def _emit(self, node: Node, kind: Kind, extent: int, writes: list[Node], formula: _Formula) -> None:
        reads = {value for value, _ in formula.loads}
        scattered = {value for value, via in formula.loads if via}
        self.kernels.append(Kernel(node, kind, extent, writes, reads, scattered))


def kernels_of(nodes: Sequence[Node], results: Collection[Node], fused: bool) -> list[Kernel]:
    """In running order. Unless `fused`, each op is a call."""
    return _Lowering(nodes, dict.fromkeys(results), fused).kernels
