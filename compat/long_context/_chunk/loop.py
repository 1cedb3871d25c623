"""One loop of a graph: its nodes, its program, and the memory that it needs while it runs."""

from collections.abc import Mapping

from torch.fx import Node

from compat._graph import hints, ops, read
from compat.long_context._chunk import totals
from compat.long_context._chunk.flow import Flow, Read
from compat.long_context._chunk.lowering import Lowering, is_product
from compat.long_context._chunk.program import encode
from compat.long_context._chunk.schedule import Stage
from compat.long_context._cost import liveness


class Loop:
    def __init__(self, flow: Flow, stage: Stage, position: Mapping[Node, int], fused: bool) -> None:
        """`position` gives the graph's order. `fused` says that Inductor compiles the body."""
        self._flow, self._fused, self.outputs = flow, fused, stage.outputs
        members, pending = set(stage.nodes), list(stage.nodes)
        while pending:
            for each in flow.reads(pending.pop()):
                if flow.is_floating(each.source) and flow.flows(each) and each.source not in members:
                    members.add(each.source)
                    pending.append(each.source)
        self._nodes = sorted(members, key=position.__getitem__)
        reads = (each for node in self._nodes for each in flow.reads(node))
        self.inputs: list[Read] = list(
            dict.fromkeys(each for each in reads if each.source not in members or not flow.flows(each))
        )
        lowering = Lowering(flow, self._nodes, self.inputs)
        self.text = encode(lowering.program(self.outputs, fused))
        self.symbols = lowering.symbols
        self._chunked = {node for node in self._nodes if flow.splits[node].result}

    @property
    def device_type(self) -> str:
        return read.tensors(self._nodes[-1])[0].device.type

    @property
    def widest(self) -> tuple[int, int]:
        """Of the largest matrix of tokens that its matmuls touch: all entries, and those of a token."""
        found = []
        for node in filter(ops.is_matmul, self._nodes):
            for value, axis in [Read(node, self._flow.splits[node].result), *self._flow.reads(node)]:
                if axis:
                    found.append((hints.numel(value), hints.numel(value) // hints.shape(value)[axis.dim]))
        return max(found)

    @property
    def largest_input(self) -> int:
        """Its entries, among the inputs that are cut into chunks."""
        return max((hints.numel(source) for source, axis in self.inputs if axis), default=0)

    def scratch_bytes(self, share: float, *, is_only_chunk: bool = False) -> int:
        """What it holds beside its inputs and outputs, when a chunk is this share of the traced tokens."""
        splits = self._flow.splits
        products = [node for node in self._nodes if is_product(node, splits[node])]
        results = [*self.outputs, *(factor for node in products for factor in node.all_input_nodes)]
        chunked = self._chunked | {ops.base_of(node) for node, axis in self.inputs if axis}
        body = liveness.peak(
            [node for node in self._nodes if node not in products],
            results,
            fused=self._fused,
            size=lambda node: int(hints.nbytes(node) * (share if node in chunked else 1)),
        ).total
        body += int(share * sum(hints.nbytes(node) for node, axis in self.inputs if axis and axis.outer != 1))
        sums = [node for node in self.outputs if not splits[node].result]
        narrow = [
            node
            for node in sums
            if totals.total_dtype(node.meta["val"].dtype).itemsize > node.meta["val"].dtype.itemsize
        ]
        if not narrow or is_only_chunk:
            return body
        largest = max(map(hints.numel, narrow))
        if not totals.adds_products_in_one_launch(narrow[0].meta["val"].device):
            body += 6 * min(largest, totals.TILE)
        # The fp32 totals are twice their outputs, and are cast one at a time.
        return 2 * sum(map(hints.numel, narrow)) + max(body, 2 * largest)
