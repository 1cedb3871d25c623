"""Put the whole and the pinned nodes of a graph in stages: loops over chunks, and what runs between them."""

import enum
from collections import defaultdict
from typing import NamedTuple

from torch.fx import Node

from compat._graph import hints, ops, read
from compat.long_context._chunk.flow import Flow
from compat.long_context._chunk.repeats import Sources, to_repeat


class Phase(enum.IntEnum):
    """The parts of a stretch, which reaches from one op that needs all tokens at once to the next."""

    BEFORE = enum.auto()
    LOOP = enum.auto()
    # A second loop that rebuilds the next attention's operands, once the last one's gradients are freed.
    REBUILD = enum.auto()


class Place(NamedTuple):
    stretch: int
    phase: Phase

    @property
    def afterwards(self) -> "Place":
        """The first at which a loop's results are whole."""
        return Place(self.stretch + 1, Phase.BEFORE)


class Stage(NamedTuple):
    nodes: list[Node]
    is_loop: bool
    # Those of its nodes that later stages read.
    outputs: list[Node]


_START = Place(0, Phase.BEFORE)


def _place(flow: Flow, sources: Sources) -> dict[Node, Place]:
    """In order, each pinned node joins the open loop if it can, and each whole one goes before it."""
    places: dict[Node, Place] = {}
    loop, last_effect = Place(0, Phase.LOOP), _START
    for node, behind in sources.items():
        if read.is_getitem(node) and (parent := node.all_input_nodes[0]) in places:
            places[node] = places[parent]  # a tuple cannot leave a loop, so its items stay with it
            continue
        ready = [
            places[source].afterwards if source in flow.pinned and not flowing else places[source]
            for source, flowing in behind
        ]
        if node in flow.pinned:
            if max(ready, default=_START) > loop:
                loop = Place(loop.stretch + 1, Phase.LOOP)
            places[node] = loop
            continue
        # Random ops, collectives and unknown ops keep their order.
        has_effect = node.op != "placeholder" and not (ops.is_pure(node) or read.is_getitem(node))
        if has_effect:
            ready.append(last_effect)
        reads_chunks = any(places[source] == loop and flow.splits[source].result for source, _ in behind)
        closes_loop = node.op == "output" or read.is_mutation(node) or ops.is_attention(node) or reads_chunks
        must_wait = closes_loop or max(ready, default=_START) >= loop
        places[node] = loop.afterwards if must_wait else Place(loop.stretch, Phase.BEFORE)
        if has_effect:
            last_effect = places[node]
        if closes_loop:
            loop = Place(loop.stretch + 1, Phase.LOOP)
    return places


def _sink(flow: Flow, sources: Sources, places: dict[Node, Place]) -> dict[Node, Place]:
    """Move a value to the later loop that uses it, where that leaves less to carry between the two."""
    places = dict(places)
    users: dict[Node, list[Node]] = defaultdict(list)
    for node, behind in sources.items():
        for source, _ in behind:
            users[source].append(node)
    for node in reversed(sources):
        if node not in flow.pinned or node in flow.needed_whole or read.is_getitem(node):
            continue
        target = min((places[user] for user in users[node]), default=_START)
        if target <= places[node] or target.phase is Phase.BEFORE or not flow.splits[node].result:
            continue
        sliced = {ops.base_of(source) for source, axis in flow.reads(node) if axis}
        carried = {
            source
            for source, flowing in sources[node]
            if (flowing or source in sliced) and all(places[user] < target for user in users[source])
        }
        if sum(map(hints.nbytes, carried)) < hints.nbytes(node):
            places[node] = target
    return places


def _part_rebuilds(flow: Flow, places: dict[Node, Place]) -> dict[Node, Place]:
    """What follows a loop's last gradient goes to a loop of its own."""
    gradients: set[Node] = set()
    last_gradient: dict[Place, int] = {}
    for index, node in enumerate(flow.nodes):
        if read.is_tangent(node) or not gradients.isdisjoint(node.all_input_nodes):
            gradients.add(node)
            if node in flow.pinned:
                last_gradient[places[node]] = index
    parted = dict(places)
    for index, node in enumerate(flow.nodes):
        if node not in flow.pinned:
            continue
        if read.is_getitem(node):
            parted[node] = parted.get(node.all_input_nodes[0], places[node])
        elif index > last_gradient.get(places[node], index):
            parted[node] = places[node]._replace(phase=Phase.REBUILD)
    return parted


def _needed(members: set[Node], outputs: list[Node], sources: Sources) -> list[Node]:
    """A value that only later loops read is not made here if they repeat it."""
    found, pending = dict.fromkeys(outputs), list(outputs)
    while pending:
        for source, flowing in sources[pending.pop()]:
            if flowing and source in members and source not in found:
                found[source] = None
                pending.append(source)
    return list(found)


def schedule(flow: Flow) -> list[Stage]:
    sources = {node: list(flow.placed_sources(node)) for node in flow.nodes if not flow.is_floating(node)}
    places = _part_rebuilds(flow, _sink(flow, sources, _place(flow, sources)))
    grouped: dict[Place, list[Node]] = defaultdict(list)
    for node in sources:
        grouped[places[node]].append(node)
    # Only a matmul makes a stretch worth a loop; Inductor fuses the rest anyway.
    loops = {
        place
        for place, nodes in grouped.items()
        if place.phase is not Phase.BEFORE and any(map(ops.is_matmul, nodes))
    }
    stages, leaving = [], set[Node]()
    for place, nodes in sorted(grouped.items(), reverse=True):
        outputs = [node for node in nodes if node in leaving]
        if place in loops:
            nodes = _needed({*nodes, *to_repeat(nodes, sources)}, outputs, sources)
        inside = set(nodes)
        leaving.update(
            source
            for node in nodes
            for source, flowing in sources[node]
            if source not in inside or not flowing
        )
        stages.append(Stage(nodes, place in loops, outputs))
    return stages[::-1]
