"""Say what a peak consists of, in the user's terms."""

from collections import Counter

from torch.fx import Node

from compat._graph import hints, ops, read
from compat.long_context._cost.liveness import Peak
from compat.long_context._cost.step import Step

# Attention may pad its mask by fewer columns than this.
_PADDING = 16


def of(peak: Peak, step: Step) -> dict[str, int]:
    """Bytes by kind, largest first."""
    results = step.results
    gradients = {ops.base_of(node) for node in read.outputs(step.backward.graph)}
    saved = {ops.base_of(node) for node in read.outputs(step.forward.graph) if node.name in step.saved}
    attended = {
        ops.base_of(source)
        for node in filter(ops.is_attention, step.nodes)
        for source in node.all_input_nodes
    }
    returns_logits = any(hints.shape(node)[-1:] == (step.vocabulary,) for node in results)

    def kind(node: Node) -> str:
        sizes = hints.shape(node)
        has_heads = len(sizes) > 3 or read.op_name(node) == "bmm"
        if has_heads and sizes[-2] == step.sequence and 0 <= sizes[-1] - step.sequence < _PADDING:
            return "a dense mask" if node in attended else "attention scores"
        if node in gradients:
            return "gradients"
        if step.vocabulary and sizes[-1:] == (step.vocabulary,):
            return "returned logits" if returns_logits else "logits"
        if node in results or read.is_tangent(node):
            return "returned values"
        return "saved activations" if node in saved or node.name in step.saved else "temporaries"

    parts = Counter({"temporaries": peak.workspace})
    for node, size in peak.alive.items():
        parts[kind(node)] += size
    return dict((+parts).most_common())
