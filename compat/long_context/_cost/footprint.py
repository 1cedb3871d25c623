"""Predict the memory of one forward and backward."""

from dataclasses import dataclass

from torch.fx import Node

from compat._graph import hints, ops, read
from compat.long_context._cost import liveness
from compat.long_context._cost.liveness import Peak
from compat.long_context._cost.step import Step


@dataclass(frozen=True)
class Footprint:
    # After a loss, the caller is taken to keep the loss alone through the backward, as `Trainer` does.
    highest: Peak
    # The peak if the caller keeps every result.
    peak_with_results: int
    # From the end of the forward to the start of the backward, beside the results.
    held: int
    # How far below the peak the step is while each call runs.
    headroom: dict[Node, int]
    backward_peak: int

    @property
    def peak(self) -> int:
        return self.highest.total


def _is_earlier_activation(node: Node, sequence: int) -> bool:
    """An input that is no weight, and so could have been freed."""
    sizes = hints.shape(node)
    return node.name.startswith("primals") and len(sizes) > 2 and sequence in sizes[:-1]


def predict(step: Step, fused: bool) -> Footprint:
    """`fused` says that Inductor will compile the graphs."""
    forward, backward, results = step.forward.graph, step.backward.graph, step.results
    inputs = backward.find_nodes(op="placeholder")
    saved = {node: step.saved[node.name].size for node in inputs if node.name in step.saved}
    base_by_name = {node.name: ops.base_of(node) for node in read.outputs(forward)}
    also_returned = {node: base_by_name[node.name] for node in saved if base_by_name[node.name] in results}

    in_forward = liveness.peak(list(forward.nodes), read.outputs(forward), fused=fused)
    in_backward = liveness.peak(
        list(backward.nodes), read.outputs(backward), fused=fused, owned_inputs=saved, read_only=also_returned
    )
    # Autograd holds a gradient for each result, and makes one of zeros if the result was not used.
    dropped = in_backward.beside(filter(read.is_tangent, inputs))
    counted = {base for node, base in also_returned.items() if node in dropped.alive}
    kept = dropped.beside(node for node in results - counted if node.op == "call_function")
    highest = max(in_forward, dropped if step.ends_in_loss else kept, key=lambda peak: peak.total)

    held = sum(size for node, size in saved.items() if node not in also_returned)
    held += sum(hints.nbytes(node) for node in inputs if _is_earlier_activation(node, step.sequence))
    headroom = {
        node: spare + highest.total - part.total
        for part in (in_forward, dropped if step.ends_in_loss else kept)
        for node, spare in part.headroom.items()
    }
    return Footprint(highest, max(in_forward.total, kept.total), held, headroom, kept.total)
