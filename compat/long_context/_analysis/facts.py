"""All that the planner needs to know about one joint graph, found once for all the plans that it tries."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from compat._graph import hints, ops, read
from compat.long_context._analysis.sequence import TokenSequence
from compat.long_context._analysis.waypoints import Stream, find_stream


def _is_scalar(node: Node) -> bool:
    return read.is_float(node) and hints.numel(node) == 1


@dataclass(frozen=True)
class Facts:
    # The nodes that the results need, in order, and what the caller gets.
    forward: Sequence[Node]
    results: Sequence[Node]
    sequence: TokenSequence
    is_one_block: bool = False

    def is_dense(self, node: Node) -> bool:
        """Whether it has an entry for each pair of tokens, as a mask does."""
        return read.rank(node) >= 3 and hints.shape(node)[-2:] == (self.sequence.length,) * 2

    @property
    def steady_inputs(self) -> list[Node]:
        """A block reads its masks and weights again, as under a checkpoint. Copies would dwarf all else."""
        if not self.is_one_block:
            return []
        products = (node for node in self.forward if read.op_name(node) in ("mm", "addmm"))
        weights = {ops.uncast(read.operands(node)[-1]) for node in products}
        masks = set(filter(self.is_dense, self.forward))
        ours = (node for node in self.forward if read.op_name(node).startswith("compat."))
        masks |= {each for node in ours for each in node.all_input_nodes if not read.is_float(each)}
        return [node for node in weights | masks if node.op == "placeholder"]

    @functools.cached_property
    def ends_in_loss(self) -> bool:
        """Whether every layer feeds a scalar result. A block's auxiliary loss does not count."""
        inputs = self.forward[0].graph.find_nodes(op="placeholder") if self.forward else []
        if not any(read.is_tangent(node) and _is_scalar(node) for node in inputs):
            return False
        feeding = read.ancestors(filter(_is_scalar, self.results))
        return all(node in feeding for node in self.forward if ops.is_matmul(node))

    @functools.cached_property
    def stream(self) -> Stream:
        return find_stream(self.forward)
