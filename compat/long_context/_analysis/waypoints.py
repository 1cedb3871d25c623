"""Find the waypoints: values of the residual stream from which the backward rebuilds one block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from compat._graph import hints, ops, read
from compat._graph.rules import Kind

# A transformer block adds to the stream twice. A gap with more additions is several blocks.
_ADDITIONS_PER_BLOCK = 2


@dataclass(frozen=True)
class Stream:
    waypoints: set[Node]
    # For each attention op, the activations that bypass it.
    around_attention: dict[Node, list[Node]]


def _activations(forward: Sequence[Node]) -> set[Node]:
    """Values downstream of a layer, as opposed to weights, masks and position tables."""
    found: set[Node] = set()
    for node in forward:
        is_layer = ops.is_linear(node) or ops.kind(node) in (Kind.ATTENTION, Kind.CONVOLUTION)
        starts = is_layer or read.op_name(node) == "embedding"
        if read.is_float(node) and (starts or not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def _depths(forward: Sequence[Node]) -> dict[Node, int]:
    """The most layers on any path to each node. Two values of one depth have only cheap ops between them."""
    depth: dict[Node, int] = {}
    for node in forward:
        is_layer = ops.is_matmul(node) or not (ops.is_pure(node) or read.is_getitem(node))
        depth[node] = max((depth.get(source, -1) + is_layer for source in node.all_input_nodes), default=0)
    return depth


def _residual_additions(nodes: Sequence[Node], depth: dict[Node, int]) -> list[Node]:
    """Sums of a layer's output and an older value with other uses too, which rules out adapters."""
    found: list[Node] = []
    for node in nodes:
        terms = node.all_input_nodes
        if (
            read.op_name(node) != "add"
            or len(terms) != 2
            or any(hints.shape(t) != hints.shape(node) for t in terms)
        ):
            continue
        older, newer = sorted(terms, key=depth.__getitem__)
        if depth[older] < depth[newer] and sum(user in depth for user in older.users) > 1:
            found.append(node)
    return found


def _around_attention(
    forward: Sequence[Node], activations: set[Node], depth: dict[Node, int]
) -> dict[Node, list[Node]]:
    position = {node: index for index, node in enumerate(forward)}
    last_use = {
        ops.base_of(source): position[node]
        for node in forward
        if not ops.is_view(node)
        for source in node.all_input_nodes
    }
    streams: dict[Node, list[Node]] = {}
    alive: list[Node] = []
    for node in forward:
        if ops.is_attention(node):
            alive = [value for value in alive if last_use.get(value, -1) > position[node]]
            # Of one depth keep the first: a parallel block also carries the stream's norm past attention.
            streams[node] = list({depth[value]: value for value in reversed(alive)}.values())
        elif node in activations and not ops.is_view(node):
            alive.append(node)
    return streams


def _spaced(layers: Sequence[Node]) -> list[Node]:
    """For a graph with no stream: the smallest result of every few layers. The last may be a head."""
    stride = max(math.isqrt(len(layers)), 2)
    groups = (layers[end - stride : end] for end in range(stride, len(layers), stride))
    return [min(reversed(group), key=hints.nbytes) for group in groups]


def find_stream(forward: Sequence[Node]) -> Stream:
    activations, depth = _activations(forward), _depths(forward)
    around = _around_attention(forward, activations, depth)
    waypoints = {value for values in around.values() for value in values}
    gaps: list[list[Node]] = [[]]
    for node in forward:
        if ops.is_attention(node):
            gaps.append([])
        elif node in activations:
            gaps[-1].append(node)
    for gap in gaps:
        additions = _residual_additions(gap, depth)
        if len(gaps) == 1 and not additions:
            waypoints.update(_spaced([node for node in gap if ops.is_matmul(node)]))
        elif len(gaps) == 1 or len(additions) > _ADDITIONS_PER_BLOCK:
            waypoints.update(additions)
        elif gap is gaps[-1]:
            waypoints.update(additions[-1:])  # parts the last block from the head
    # Embeddings are cheaper to look up again than to keep.
    return Stream({node for node in waypoints if read.op_name(node) != "embedding"}, around)
