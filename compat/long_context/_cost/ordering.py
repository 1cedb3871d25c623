"""Inductor reorders a graph's launches where that lowers its own estimate of the peak."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from torch.fx import Node

from compat.long_context._cost.fusion import Launch


class _Run:
    """The launches that have run so far, and the memory that they leave."""

    def __init__(self, launches: Sequence[Launch], sizes: dict[Node, int], kept: Collection[Node]) -> None:
        self._sizes, self._kept = sizes, kept
        self._readers: dict[Node, set[Launch]] = defaultdict(set)
        for launch in launches:
            for value in launch.reads:
                self._readers[value].add(launch)
        self._allocates = {launch: sum(sizes[value] for value in launch.writes) for launch in launches}
        self._frees = {launch: self._count_frees(launch) for launch in launches}
        self.alive = self.peak = sum(sizes.values()) - sum(self._allocates.values())

    def _count_frees(self, launch: Launch) -> int:
        values = {*launch.reads, *launch.writes}
        spent = [value for value in values if value not in self._kept and self._readers[value] <= {launch}]
        return sum(self._sizes.get(value, 0) for value in spent)

    def cost(self, launch: Launch) -> tuple[int, int, int]:
        """First, not to raise the peak; then, to leave the least."""
        allocates = self._allocates[launch]
        return max(self.alive + allocates, self.peak), allocates - self._frees[launch], launch.first

    def add(self, launch: Launch) -> None:
        self.peak, growth, _ = self.cost(launch)
        self.alive += growth
        for readers in (self._readers[value] for value in launch.reads):
            readers.discard(launch)
            if len(readers) == 1:
                self._frees.update({last: self._count_frees(last) for last in readers})


def for_least_memory(
    launches: list[Launch], kept: Collection[Node], size: Callable[[Node], int], owned: dict[Node, int]
) -> list[Launch]:
    """The order given, or the greedy one if that is better."""
    maker = {value: launch for launch in launches for value in launch.writes}
    sizes = {value: size(value) for value in maker} | owned
    given, greedy = _Run(launches, sizes, kept), _Run(launches, sizes, kept)
    waits_for = {launch: {maker[v] for v in launch.reads if v in maker} - {launch} for launch in launches}
    followers: dict[Launch, list[Launch]] = defaultdict(list)
    for launch in launches:
        given.add(launch)
        for source in waits_for[launch]:
            followers[source].append(launch)

    order, ready = [], {launch for launch in launches if not waits_for[launch]}
    while ready and greedy.peak < given.peak:
        order.append(launch := min(ready, key=greedy.cost))
        greedy.add(launch)
        ready.remove(launch)
        for follower in followers[launch]:
            waits_for[follower].remove(launch)
            if not waits_for[follower]:
                ready.add(follower)
    return order if greedy.peak < given.peak else launches
