"""A partitioned graph: one forward and its backward."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule, Node

from compat._graph import hints, ops, read


class Saved(NamedTuple):
    size: int
    maker: str


@dataclass(frozen=True)
class Step:
    forward: GraphModule
    backward: GraphModule
    # How many of the forward's outputs go to the caller.
    result_count: int
    sequence: int
    ends_in_loss: bool
    # The rest is taken before chunking, which hides ops in loops. `saved` is by the backward's input names.
    saved: dict[str, Saved]
    flops: int
    # The width of the last matmul's result if it is the widest, and else 0.
    vocabulary: int

    @classmethod
    def of(
        cls, forward: GraphModule, backward: GraphModule, result_count: int, sequence: int, ends_in_loss: bool
    ) -> "Step":
        wanted = {node.name for node in backward.graph.find_nodes(op="placeholder")}
        names = {ops.base_of(node): node.name for node in read.outputs(forward.graph) if node.name in wanted}
        saved = {
            name: Saved(hints.nbytes(node), read.maker_name(node))
            for node, name in names.items()
            if node.op == "call_function" and read.tensors(node)
        }
        widths = [hints.shape(node)[-1] for node in forward.graph.nodes if ops.is_linear(node)]
        has_head = len(widths) > (0 if ends_in_loss else 1) and widths[-1] > max(widths[:-1], default=0)
        vocabulary = widths[-1] if has_head else 0
        needed = ops.count_flops(forward, backward)
        return cls(forward, backward, result_count, sequence, ends_in_loss, saved, needed, vocabulary)

    @property
    def results(self) -> set[Node]:
        """The values of the forward whose memory the caller gets."""
        return {ops.base_of(node) for node in read.outputs(self.forward.graph, self.result_count)}

    @property
    def continues_a_stack(self) -> bool:
        """Whether it takes a stream that needs a gradient, and returns one of the same shape."""
        tangents = filter(read.is_tangent, self.backward.graph.find_nodes(op="placeholder"))
        shapes = set(map(hints.shape, tangents)) & set(map(hints.shape, read.outputs(self.backward.graph)))
        return any(self.sequence in sizes[:-1] for sizes in shapes)

    @property
    def nodes(self) -> list[Node]:
        return [*self.forward.graph.nodes, *self.backward.graph.nodes]
