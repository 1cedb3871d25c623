"""Predict the memory of one forward and backward, and say what it consists of."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule, Node

from compat.long_context import flops, liveness, ops, workspaces


class Saved(NamedTuple):
    size: int
    maker: str


@dataclass(frozen=True)
class Step:
    """A partitioned graph. `saved` and `flops` are taken before chunking, which hides the ops in loops."""

    forward: GraphModule
    backward: GraphModule
    # How many of the forward's outputs go to the caller.
    result_count: int
    sequence: int
    ends_in_loss: bool
    # By the name of the backward's input.
    saved: dict[str, Saved]
    flops: int
    # The width of the last matmul's result if it is the widest, and else 0.
    vocabulary: int

    @property
    def returns_logits(self) -> bool:
        results = _outputs(self.forward, self.result_count)
        return any(ops.shape(node)[-1:] == (self.vocabulary,) for node in results)

    @classmethod
    def of(
        cls, forward: GraphModule, backward: GraphModule, result_count: int, sequence: int, ends_in_loss: bool
    ) -> "Step":
        wanted = {node.name for node in _inputs(backward)}
        names = {ops.base_of(node): node.name for node in _outputs(forward) if node.name in wanted}
        saved = {
            name: Saved(ops.nbytes(node), _maker(node))
            for node, name in names.items()
            if node.op == "call_function" and ops.tensors(node)
        }
        *others, last = [
            0,
            *(ops.shape(node)[-1] for node in forward.graph.nodes if ops.op_name(node) in ("mm", "addmm")),
        ]
        vocabulary = last if last > max(others, default=0) else 0
        needed = flops.count(forward, backward)
        return cls(forward, backward, result_count, sequence, ends_in_loss, saved, needed, vocabulary)


@dataclass(frozen=True)
class Footprint:
    peak: int
    # The same if the caller keeps every result through the backward. After a loss, most keep the loss alone.
    peak_with_results: int
    # From the end of the forward to the start of the backward, beside the results.
    held: int
    at_peak: dict[str, int]


def _inputs(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _outputs(module: GraphModule, count: int | None = None) -> list[Node]:
    return [
        value for value in module.graph.find_nodes(op="output")[0].args[0][:count] if isinstance(value, Node)
    ]


def _maker(node: Node) -> str:
    source = node.all_input_nodes[0] if ops.is_getitem(node) else node
    return ops.op_name(source) or str(source.target)


def predict(step: Step, fused: bool) -> Footprint:
    """`fused` says that Inductor will compile the graphs."""
    inputs = _inputs(step.backward)
    results = {ops.base_of(node) for node in _outputs(step.forward, step.result_count)}
    saved = {node: step.saved[node.name].size for node in inputs if node.name in step.saved}
    # Autograd holds a gradient for each result, and makes one of zeros if the result was not used.
    tangents = {node: ops.nbytes(node) for node in inputs if ops.is_tangent(node)}
    base_by_name = {node.name: ops.base_of(node) for node in _outputs(step.forward)}
    also_returned = {node: base_by_name[node.name] for node in saved if base_by_name[node.name] in results}

    in_forward = liveness.peak(list(step.forward.graph.nodes), _outputs(step.forward), fused=fused)
    in_backward = liveness.peak(
        list(step.backward.graph.nodes),
        _outputs(step.backward),
        fused=fused,
        owned_inputs=saved,
        read_only=also_returned,
    )
    dropped = liveness.Peak(in_backward.alive | tangents, in_backward.workspace)
    counted = {base for node, base in also_returned.items() if node in dropped.alive}
    returned = {node: ops.nbytes(node) for node in results - counted if node.op == "call_function"}
    kept = liveness.Peak(dropped.alive | returned, dropped.workspace)
    peak = max(in_forward, dropped if step.ends_in_loss else kept, key=lambda moment: moment.total)

    held = sum(size for node, size in saved.items() if node not in also_returned)
    held += sum(ops.nbytes(node) for node in inputs if _is_earlier_activation(node, step))
    return Footprint(peak.total, max(in_forward.total, kept.total), held, _parts(peak, step))


def _is_earlier_activation(node: Node, step: Step) -> bool:
    """An input that is no weight, and so could have been freed."""
    sizes = ops.shape(node)
    return node.name.startswith("primals") and len(sizes) > 2 and step.sequence in sizes[:-1]


def _parts(peak: liveness.Peak, step: Step) -> dict[str, int]:
    results = {ops.base_of(node) for node in _outputs(step.forward, step.result_count)}
    gradients = {ops.base_of(node) for node in _outputs(step.backward)}
    saved = {ops.base_of(node) for node in _outputs(step.forward) if node.name in step.saved}
    masks = {
        ops.base_of(source)
        for module in (step.forward, step.backward)
        for node in filter(ops.is_attention, module.graph.nodes)
        for source in node.all_input_nodes
    }

    def kind(node: Node) -> str:
        sizes = ops.shape(node)
        is_returned = node in results or ops.is_tangent(node)
        # Attention may pad its mask by a few columns.
        if len(sizes) > 2 and sizes[-2] == step.sequence and 0 <= sizes[-1] - step.sequence < 16:
            if len(sizes) > 3 and node in masks:
                return "a dense mask"
            if len(sizes) > 3 or ops.op_name(node) == "bmm":
                return "attention scores"
        if node in gradients:
            return "gradients"
        if step.vocabulary and sizes[-1:] == (step.vocabulary,):
            return "returned logits" if is_returned or step.returns_logits else "logits"
        if is_returned:
            return "returned values"
        return "saved activations" if node in saved or node.name in step.saved else "temporaries"

    parts = Counter({"temporaries": peak.workspace})
    for node, size in peak.alive.items():
        parts[kind(node)] += size
    return dict((+parts).most_common())


def unknown_workspaces(step: Step) -> list[str]:
    nodes = [node for module in (step.forward, step.backward) for node in module.graph.nodes]
    return sorted({_maker(node) for node in nodes if not workspaces.is_known(node)})
