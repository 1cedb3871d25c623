"""Predict a plan's peak memory by liveness, and count its FLOPs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import GraphModule, Node

from compat._nodes import argument
from compat.long_context import ops

# In a node's metadata: bytes that the op holds only while it runs.
SCRATCH = "compat_scratch_bytes"
# Kernels further apart than this many nodes, about one block of a backward, are not taken to merge.
_MERGE_REACH = 200


def _is_fusible(node: Node) -> bool:
    return ops.is_elementwise(node) or ops.op_name(node) in ops.MOVES or ops.op_name(node) == "scatter"


def _scratch(node: Node) -> int:
    if "flash_attention_for_cpu" in (name := ops.op_name(node)):
        # Each thread holds a block of scores, and in the backward one of their gradients.
        query, key = (ops.shape(argument(node, operand))[-2] for operand in ("query", "key"))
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


@dataclass
class _Buffer:
    size: int
    first: int
    last: int
    # Allocated by Inductor's own code, and not by a kernel that it calls.
    is_pooled: bool = False


def _merge_and_overwrite(kernels: list[tuple[Node, int, set[Node]]], buffers: dict[Node, _Buffer]) -> None:
    """Inductor merges kernels that share their largest input, and lets a lone one overwrite that input."""
    readers: dict[Node, list[int]] = defaultdict(list)
    for _, index, reads in kernels:
        for value in reads:
            readers[value].append(index)
    for node, index, reads in kernels:
        largest = max((buffers[value].size for value in reads), default=0)
        shared = [value for value in reads if buffers[value].size == largest]
        runs_at = max(
            (i for value in shared for i in readers[value] if i < index + _MERGE_REACH), default=index
        )
        for value in reads:
            buffers[value].last = max(buffers[value].last, runs_at)
        spent = [buffers[value] for value in shared if buffers[value].last == index]
        if ops.is_elementwise(node) and spent and node in buffers and buffers[node].size == largest:
            spent[0].last = index - 1


def _hold_for_reuse(buffers: list[_Buffer]) -> None:
    """Inductor does not free a buffer that a later one of the same size can take over."""
    idle: dict[int, list[_Buffer]] = defaultdict(list)
    events = [(b.first, False, b) for b in buffers] + [(b.last, True, b) for b in buffers]
    for index, is_release, buffer in sorted(events, key=lambda event: event[:2]):
        if is_release:
            idle[buffer.size].append(buffer)
        elif idle[buffer.size]:
            idle[buffer.size].pop().last = index - 1


def peak_bytes(
    nodes: Sequence[Node],
    results: Iterable[Node],
    *,
    fused: bool,
    size: Callable[[Node], int] = ops.nbytes,
    owned_inputs: dict[Node, int] | None = None,
) -> int:
    """The most bytes alive while `nodes` run in order, each value being freed after its last use."""
    kept, members = {ops.base_of(node) for node in results}, set(nodes)
    inlined = _never_stored(nodes, kept) if fused else set()
    buffers = {node: _Buffer(count, 0, 0) for node, count in (owned_inputs or {}).items()}
    behind: dict[Node, set[Node]] = {}
    kernels: list[tuple[Node, int, set[Node]]] = []
    for index, node in enumerate(nodes):
        reads = set[Node]().union(*(behind.get(source, {source}) for source in node.all_input_nodes))
        if ops.is_view(node) or node in inlined:
            behind[node] = reads
        elif node.op == "call_function" and not ops.is_getitem(node):
            for value in reads & buffers.keys():
                buffers[value].last = index
            if fused and (_is_fusible(node) or ops.op_name(node) in ops.REDUCTIONS):
                kernels.append((node, index, reads & buffers.keys()))
            is_pooled = fused and ops.is_pure(node)
            for value in [user for user in node.users if ops.is_getitem(user) and user in members] or [node]:
                buffers[value] = _Buffer(0 if ops.is_mutation(node) else size(value), index, index, is_pooled)
    for node in kept & buffers.keys():
        buffers[node].last = len(nodes)
    _merge_and_overwrite(kernels, buffers)
    _hold_for_reuse([buffer for node, buffer in buffers.items() if buffer.is_pooled and node not in kept])
    changes = [0] * (len(nodes) + 2)
    for buffer in buffers.values():
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    alive = itertools.accumulate(changes)
    return max((count + _scratch(node) for node, count in zip(nodes, alive, strict=False)), default=0)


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
        query, key = (ops.shape(argument(node, operand)) for operand in ("query", "key"))
        # Two products forward and five backward, with no discount for a causal mask, as torch counts them.
        return 2 * math.prod(query) * key[-2] * (5 if "backward" in name else 2)
    return 0


def flops(*modules: GraphModule) -> int:
    """Of matmuls and scaled dot-product attention."""
    return sum(_flops(node) for module in modules for node in module.graph.nodes)
