"""Keeps collectives in one order on all ranks, whatever order their graphs ask in.

A rank never issues a collective because it wants one. It states a wish, and all ranks run the union
of the wishes: a rank can always lend its shard to a gather, and zeros to a sum. Stating wishes is a
small all-reduce, the vote. Once every rank has wished the same in two passes running, the rounds are
replayed without votes. A rank that then strays plays the script out and asks in the closing vote.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple


class Round(NamedTuple):
    """Indices of the weights to gather, and of those whose gradients to reduce."""

    gathers: frozenset[int] = frozenset()
    reductions: frozenset[int] = frozenset()


_NOTHING = Round()


class Agreement:
    """For `count` weights. `unite` is the collective: it gives each mark's maximum over all ranks."""

    def __init__(
        self, count: int, unite: Callable[[bytearray], Sequence[int]], run: Callable[[Round], None]
    ) -> None:
        self._count, self._unite, self._run = count, unite, run
        self._scripts: dict[Hashable, list[Round]] = {}  # the same on every rank
        self._earlier_wishes: dict[Hashable, list[Round]] = {}
        self.begin(None)

    def begin(self, kind: Hashable) -> None:
        """Start a pass. Passes of one kind are expected to repeat."""
        self._kind = kind
        self._script = deque(self._scripts.get(kind, ()))
        self._wishes: list[Round] = []
        self._rounds: list[Round] = []

    @property
    def has_communicated(self) -> bool:
        return bool(self._rounds)

    def obtain(self, wish: Round) -> None:
        """Run rounds until all that was wished for has been issued."""
        self._wishes.append(wish)
        while wish != _NOTHING:
            agreed = self._script.popleft() if self._script else self._vote(wish, changed=False)[0]
            self._play(agreed)
            wish = Round(wish.gathers - agreed.gathers, wish.reductions - agreed.reductions)

    def finish(self) -> None:
        """Serve the other ranks until none wants more."""
        while self._script:
            self._play(self._script.popleft())
        changed = self._wishes != self._earlier_wishes.get(self._kind)
        while True:
            agreed, any_changed = self._vote(_NOTHING, changed)
            if agreed == _NOTHING:
                break
            self._play(agreed)
        self._earlier_wishes[self._kind] = self._wishes
        self._scripts[self._kind] = [] if any_changed else self._rounds

    def _play(self, agreed: Round) -> None:
        self._rounds.append(agreed)
        self._run(agreed)

    def _vote(self, wish: Round, changed: bool) -> tuple[Round, bool]:
        count = self._count
        marks = bytearray(2 * count + 1)
        for index in wish.gathers:
            marks[index] = 1
        for index in wish.reductions:
            marks[count + index] = 1
        marks[-1] = changed
        union = self._unite(marks)
        gathers = frozenset(index for index in range(count) if union[index])
        reductions = frozenset(index for index in range(count) if union[count + index])
        return Round(gathers, reductions), bool(union[-1])
