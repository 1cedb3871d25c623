"""A partitioned graph: one forward and its backward."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule, Node

from compat.long_context import flops, ops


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
        names = {ops.base_of(node): node.name for node in ops.outputs(forward.graph) if node.name in wanted}
        saved = {
            name: Saved(ops.nbytes(node), ops.maker_name(node))
            for node, name in names.items()
            if node.op == "call_function" and ops.tensors(node)
        }
        widths = [ops.shape(node)[-1] for node in forward.graph.nodes if ops.op_name(node) in ("mm", "addmm")]
        has_head = len(widths) > (0 if ends_in_loss else 1) and widths[-1] > max(widths[:-1], default=0)
        vocabulary = widths[-1] if has_head else 0
        needed = flops.count(forward, backward)
        return cls(forward, backward, result_count, sequence, ends_in_loss, saved, needed, vocabulary)

    @property
    def results(self) -> set[Node]:
        """The values of the forward whose memory the caller gets."""
        return {ops.base_of(node) for node in ops.outputs(self.forward.graph, self.result_count)}

    @property
    def continues_a_stack(self) -> bool:
        """Whether it takes a stream that needs a gradient, and returns one of the same shape."""
        tangents = filter(ops.is_tangent, self.backward.graph.find_nodes(op="placeholder"))
        shapes = set(map(ops.shape, tangents)) & set(map(ops.shape, ops.outputs(self.backward.graph)))
        return any(self.sequence in sizes[:-1] for sizes in shapes)

    @property
    def nodes(self) -> list[Node]:
        return [*self.forward.graph.nodes, *self.backward.graph.nodes]
