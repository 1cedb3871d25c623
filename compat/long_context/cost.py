"""Predict a plan's peak memory by liveness, and count its FLOPs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.fx import GraphModule, Node

from compat.long_context import ops

# In a node's metadata: bytes that the op holds only while it runs.
SCRATCH = "compat_scratch_bytes"


def _is_fusible(node: Node) -> bool:
    return ops.is_elementwise(node) or ops.op_name(node) in ops.MOVES or ops.op_name(node) == "scatter"


def _scratch(node: Node) -> int:
    if "flash_attention_for_cpu" in (name := ops.op_name(node)):
        # Each thread holds a block of scores, and in the backward one of their gradients.
        query, key = (ops.shape(ops.argument(node, operand))[-2] for operand in ("query", "key"))
        return torch.get_num_threads() * min(query, 256) * min(key, 512) * (8 if "backward" in name else 4)
    return int(node.meta.get(SCRATCH, 0))


def _never_stored(nodes: Sequence[Node], kept: set[Node]) -> set[Node]:
    """Values that Inductor computes inside the kernels that read them."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if not ops.is_view(node):
            for source in node.all_input_nodes:
                readers[ops.base_of(source)].append(node)
    inlined: dict[Node, set[Node]] = {}
    for node in filter(_is_fusible, nodes):
        if node in kept or not all(_is_fusible(r) or ops.op_name(r) in ops.REDUCTIONS for r in readers[node]):
            continue
        reads = set[Node]().union(*(inlined.get(s, {s}) for s in map(ops.base_of, node.all_input_nodes)))
        # Inductor stores a value that is read more than once and is itself made of many reads.
        if len(readers[node]) <= 1 or len(reads) <= 4:
            inlined[node] = reads
    return set(inlined)


def peak_bytes(
    nodes: Sequence[Node],
    results: Iterable[Node],
    *,
    fused: bool,
    size: Callable[[Node], int] = ops.nbytes,
    owned_inputs: dict[Node, int] | None = None,
) -> int:
    """The most bytes alive while `nodes` run in order, each value being freed after its last use."""
    kept = {ops.base_of(node) for node in results}
    inlined = _never_stored(nodes, kept) if fused else set()
    stored: dict[Node, set[Node]] = {}
    last_use: dict[Node, int] = {}
    for index, node in enumerate(nodes):
        reads = set[Node]().union(*(stored.get(source, {source}) for source in node.all_input_nodes))
        if ops.is_view(node) or node in inlined:
            stored[node] = reads
        elif not ops.is_getitem(node):
            last_use.update(dict.fromkeys(reads, index))
    freed_at: dict[int, list[Node]] = defaultdict(list)
    sizes = dict(owned_inputs or {})
    for node in sizes:
        if node not in kept:
            freed_at[last_use.get(node, 0)].append(node)
    alive = peak = sum(sizes.values())
    members = set(nodes)
    for index, node in enumerate(nodes):
        if node.op == "call_function" and not (
            node in stored or ops.is_getitem(node) or ops.is_mutation(node)
        ):
            for value in [user for user in node.users if ops.is_getitem(user) and user in members] or [node]:
                sizes[value] = size(value)
                alive += sizes[value]
                if value not in kept:
                    freed_at[last_use.get(value, index)].append(value)
            overwrites = fused and ops.is_elementwise(node)
            reused = overwrites and any(v is not node and sizes[v] == sizes[node] for v in freed_at[index])
            peak = max(peak, alive + _scratch(node) - (sizes[node] if reused else 0))
        alive -= sum(sizes[value] for value in freed_at[index])
    return peak


def _results(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="output")[0].all_input_nodes)


def saved_activations(forward: GraphModule, backward: GraphModule) -> dict[Node, str]:
    """The forward's own values that the backward reads, each with the name that it has there."""
    wanted = {node.name for node in backward.graph.find_nodes(op="placeholder")}
    saved = {ops.base_of(node): node.name for node in _results(forward) if node.name in wanted}
    return {node: name for node, name in saved.items() if node.op == "call_function" and ops.tensors(node)}


def step_peak_bytes(forward: GraphModule, backward: GraphModule, saved: dict[str, int], fused: bool) -> int:
    """Over the forward and the backward. `saved` gives the bytes behind each saved input of the backward."""
    inputs = backward.graph.find_nodes(op="placeholder")
    in_backward = peak_bytes(
        list(backward.graph.nodes),
        _results(backward),
        fused=fused,
        owned_inputs={node: saved[node.name] for node in inputs if node.name in saved},
    )
    # The caller holds each differentiable output, and autograd its gradient.
    outputs_and_gradients = 2 * sum(ops.nbytes(node) for node in inputs if ops.is_tangent(node))
    in_forward = peak_bytes(list(forward.graph.nodes), _results(forward), fused=fused)
    return max(in_forward, in_backward + outputs_and_gradients)


def _flops(node: Node) -> int:
    name = ops.op_name(node)
    if name in ops.MATMULS:
        return 2 * math.prod(ops.shape(node)) * ops.shape(ops.operands(node)[-1])[-2]
    if "scaled_dot_product" in name:
        query, key = (ops.shape(ops.argument(node, operand)) for operand in ("query", "key"))
        # Two products forward and five backward, with no discount for a causal mask, as torch counts them.
        return 2 * math.prod(query) * key[-2] * (5 if "backward" in name else 2)
    return 0


def flops(*modules: GraphModule) -> int:
    """Of matmuls and scaled dot-product attention."""
    return sum(_flops(node) for module in modules for node in module.graph.nodes)
