"""The most memory that a graph holds while it runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from compat._engine.versions import torch_matches
from compat._graph import hints, ops, read
from compat.long_context._cost import fusion, ordering, workspaces
from compat.long_context._cost.fusion import Launch
from compat.long_context._cost.kernels import kernels_of


@dataclass(frozen=True)
class Peak:
    # The bytes of each value that is alive, and the workspace of the op that is running.
    alive: dict[Node, int]
    workspace: int
    # How far below the peak the graph is while each call runs.
    headroom: dict[Node, int]

    @property
    def total(self) -> int:
        return sum(self.alive.values()) + self.workspace

    def beside(self, values: Iterable[Node]) -> "Peak":
        return replace(self, alive=self.alive | {node: hints.nbytes(node) for node in values})


@dataclass
class _Buffer:
    size: int
    # Positions of launches.
    first: int
    last: int
    # Allocated by Inductor's own code, and not by a kernel that it calls.
    is_pooled: bool = False
    # Whether it takes its memory from another buffer, and whether it passes it on at `last`.
    inherits: bool = False
    has_heir: bool = False


def _allocates_itself(node: Node) -> bool:
    """Inductor hands an output buffer to the plain matmuls alone."""
    return ops.is_matmul(node) and read.op_name(node) not in ("mm", "addmm", "bmm", "baddbmm")


def _totals(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """The bytes alive at each position, from each buffer's size and its first and last positions."""
    changes = [0] * (length + 2)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))


class _Timeline:
    def __init__(
        self,
        launches: Sequence[Launch],
        kept: set[Node],
        size: Callable[[Node], int],
        owned: Mapping[Node, int],
    ) -> None:
        self._launches = launches
        self._size = size
        self._last_read = {value: index for index, launch in enumerate(launches) for value in launch.reads}
        self._last_read.update(dict.fromkeys(kept, len(launches)))
        self._buffers = {
            node: _Buffer(count, 0, self._last_read.get(node, 0)) for node, count in owned.items()
        }
        # On the CPU, the launches between two calls become one function, which allocates for all at once.
        is_new = [a.is_call or b.is_call or not b.is_on_cpu for a, b in itertools.pairwise(launches)]
        self._moments = [*itertools.accumulate(is_new, initial=0), len(launches)]

    def allocate(self, read_only: Collection[Node]) -> None:
        for index, launch in enumerate(self._launches):
            for kernel, value in [(each, value) for each in launch.kernels for value in each.writes]:
                last = self._last_read.get(value, index)
                buffer = _Buffer(
                    self._size(value),
                    index,
                    last,
                    ops.is_pure(kernel.node) and not _allocates_itself(kernel.node),
                )
                for source in launch.may_overwrite(kernel):
                    spent = None if source in read_only else self._buffers.get(source)
                    if spent and (spent.last, spent.size, spent.has_heir) == (index, buffer.size, False):
                        spent.has_heir = buffer.inherits = True
                        break
                if buffer.inherits or last > index or not launch.keeps_in_registers(kernel, value):
                    self._buffers[value] = buffer

    def hold_for_reuse(self) -> None:
        """Inductor does not free a buffer that a later one of the same size can take over.

        From 2.9 it does if that would raise its own estimate of the peak, in which nothing is overwritten.
        On the CPU, measured peaks are then closest to those with no buffer held.
        """
        is_limited = torch_matches(">=2.9")
        if is_limited and all(launch.is_on_cpu for launch in self._launches):
            return
        estimate = _totals(((b.size, b.first, b.last) for b in self._buffers.values()), len(self._launches))
        limit = max(estimate) if is_limited else math.inf
        pooled = [buffer for buffer in self._buffers.values() if buffer.is_pooled]
        events = [(self._moments[b.first], False, b) for b in pooled if not b.inherits]
        events += [(self._moments[b.last], True, b) for b in pooled if not b.has_heir]
        idle: dict[int, list[_Buffer]] = defaultdict(list)
        for _, is_release, buffer in sorted(events, key=lambda event: event[:2]):
            if is_release:
                idle[buffer.size].append(buffer)
            elif idle[buffer.size]:
                wait = slice(idle[buffer.size][-1].last + 1, buffer.first)
                if max(estimate[wait], default=0) + buffer.size <= limit:
                    estimate[wait] = [count + buffer.size for count in estimate[wait]]
                    spent = idle[buffer.size].pop()
                    spent.last, spent.has_heir = buffer.first, True

    def peak(self) -> Peak:
        spans = {
            node: (buffer.size, self._moments[buffer.first], self._moments[buffer.last] - buffer.has_heir)
            for node, buffer in self._buffers.items()
        }
        totals = _totals(spans.values(), len(self._launches))
        launches = zip(self._launches, self._moments, strict=False)
        calls = {moment: launch.kernels[0].node for launch, moment in launches if launch.is_call}
        workspace = {moment: workspaces.size(node, self._size(node)) for moment, node in calls.items()}
        totals = [total + workspace.get(moment, 0) for moment, total in enumerate(totals)]
        moment = totals.index(max(totals))
        headroom = {node: totals[moment] - totals[when] for when, node in calls.items()}
        alive = {node: size for node, (size, first, last) in spans.items() if first <= moment <= last}
        return Peak(alive, workspace.get(moment, 0), headroom)


def peak(
    nodes: Sequence[Node],
    results: Collection[Node],
    *,
    fused: bool,
    size: Callable[[Node], int] = hints.nbytes,
    owned_inputs: Mapping[Node, int] | None = None,
    read_only: Collection[Node] = (),
) -> Peak:
    """Each value is freed after its last use. `fused` says that Inductor compiles the nodes.

    `owned_inputs` count too, with the bytes behind each. They may be overwritten unless they are `read_only`.
    """
    launches = fusion.merge(kernels_of(nodes, results, fused), size)
    kept, owned = {ops.base_of(node) for node in results}, dict(owned_inputs or {})
    if fused:
        launches = ordering.for_least_memory(launches, kept, size, owned)
    timeline = _Timeline(launches, kept, size, owned)
    timeline.allocate(read_only)
    if fused and not any(workspaces.KEY in node.meta for node in nodes):  # see `_chunk.buffers`
        timeline.hold_for_reuse()
    return timeline.peak()
