"""Decides what this rank wishes for: which weights to prefetch, and when to reduce gradients."""

from collections.abc import Hashable

import torch
import torch.distributed as dist

from compat.zero3._agreement import Agreement, Round
from compat.zero3._buckets import Gather, Peers, Reduction, as_rows, split_into_buckets
from compat.zero3._deepspeed import Engine
from compat.zero3._ledger import Ledger
from compat.zero3._limits import Limits
from compat.zero3._streams import Throttle, in_turn_with
from compat.zero3._weight import Weight

BACKWARD = "backward"


class Exchange:
    def __init__(self, engine: Engine, weights: list[Weight], ledger: Ledger) -> None:
        self._weights, self._ledger, self._engine = weights, ledger, engine
        self._peers = Peers(weights[0].group)
        self._optimized = engine.optimized_ids()

        limits = Limits.of(engine)
        self._prefetch_numel, self._live_numel = limits.prefetch, limits.live
        # Halved: one bucket is in flight while the next is used or filled.
        self._gather_numel, self._reduce_numel = limits.prefetch // 2, limits.reduce // 2
        self._gather_throttle, self._reduce_throttle = Throttle(), Throttle()

        self._orders: dict[Hashable, list[Weight]] = {}
        self._agreement = Agreement(len(weights), self._unite, self._run)
        self.reset()

    def reset(self) -> None:
        """Forget an unfinished pass. The failure may be this rank's alone, so nothing shared changes."""
        self._window: set[Weight] = set()
        self._fetched: dict[Weight, Gather] = {}
        self._gradients: dict[Weight, torch.Tensor] = {}
        self._gradient_numel = 0
        self._reduction: Reduction | None = None

    def begin(self, kind: Hashable) -> None:
        self._kind = kind
        guess = self._weights[::-1] if kind == BACKWARD else self._weights
        self._expected = self._orders.get(kind, guess)
        self._position = 0
        self._order: list[Weight] = []
        self._agreement.begin(kind)

    def finish(self, may_be_alone: bool) -> None:
        """End the pass. `may_be_alone` says that other ranks need not be in one."""
        self._move_window(set())
        self._reduce_gradients()
        if self._agreement.has_communicated or not may_be_alone:
            self._agreement.finish()
            self._orders[self._kind] = self._order
        self._hand_over()

    def gather(self, weight: Weight) -> torch.Tensor:
        self._order.append(weight)
        upcoming, is_last = self._upcoming(weight)
        self._move_window({weight, *upcoming})
        missing = [other for other in self._window if other not in self._fetched]
        worthwhile = is_last or sum(other.numel for other in missing) >= self._gather_numel
        if missing and (worthwhile or weight not in self._fetched):
            self._agreement.obtain(Round(gathers=frozenset(other.index for other in missing)))
        again = weight in upcoming
        return (self._fetched[weight] if again else self._fetched.pop(weight)).take(weight, again)

    def gather_persistent(self) -> None:
        """Make the persistent parameters whole. Their state is the same on all ranks, so there is no vote."""
        absent = [weight for weight in self._weights if weight.persistent and weight.partitioned]
        for members, dtype in split_into_buckets(absent, lambda weight: weight.dtype, self._prefetch_numel):
            self._gather_throttle.wait_for_room()
            gather = Gather(members, dtype, self._peers, ledger=None)
            for weight in members:
                weight.make_resident(gather.take(weight, again=False))

    def reduce(self, weight: Weight, grad: torch.Tensor) -> None:
        if weight.id not in self._optimized:
            return
        if self._gradient_numel + weight.numel > self._reduce_numel:
            self._reduce_gradients()
        rows = as_rows(weight, grad, self._engine.reduce_dtype(weight), self._peers.world)
        if weight in self._gradients:
            self._gradients[weight] += rows
        else:
            self._gradients[weight] = rows
            self._gradient_numel += weight.numel
        del rows
        if self._gradient_numel >= self._reduce_numel:
            self._reduce_gradients()

    def _upcoming(self, weight: Weight) -> tuple[set[Weight], bool]:
        """What followed this weight in the last such pass, up to the limits; and whether that is all."""
        expected = self._expected
        for start in (self._position, 0):
            try:
                self._position = expected.index(weight, start) + 1
                break
            except ValueError:
                continue
        upcoming: set[Weight] = set()
        numel = 0
        for position in range(self._position, len(expected)):
            other = expected[position]
            if other in upcoming or other.resident:
                continue
            # Like DeepSpeed's, the prefetch may end part-way through a weight; the live limit may not.
            if numel >= self._prefetch_numel or weight.numel + numel + other.numel > self._live_numel:
                return upcoming, False
            upcoming.add(other)
            numel += other.numel
        return upcoming, True

    def _move_window(self, window: set[Weight]) -> None:
        self._window = window
        for weight, gather in list(self._fetched.items()):
            if weight not in window or gather.is_stale(weight):
                self._fetched.pop(weight).wait()

    def _reduce_gradients(self) -> None:
        if self._gradients:
            self._agreement.obtain(Round(reductions=frozenset(weight.index for weight in self._gradients)))

    def _unite(self, marks: bytearray) -> list[int]:
        ballot = torch.frombuffer(marks, dtype=torch.uint8).to(self._weights[0].device)
        dist.all_reduce(ballot, dist.ReduceOp.MAX, self._peers.group)
        return ballot.tolist()

    def _run(self, agreed: Round) -> None:
        # Soonest needed first, as far as all ranks can tell without talking.
        wanted = [self._weights[index] for index in sorted(agreed.gathers, reverse=self._kind == BACKWARD)]
        for members, dtype in split_into_buckets(wanted, _gather_dtype, self._prefetch_numel):
            self._gather_throttle.wait_for_room()
            gather = Gather(members, dtype, self._peers, self._ledger)
            mine = [weight for weight in members if weight in self._window and weight not in self._fetched]
            self._fetched.update(dict.fromkeys(mine, gather))
            if not mine:
                gather.wait()

        ready = [self._weights[index] for index in sorted(agreed.reductions)]
        for members, dtype in split_into_buckets(ready, self._engine.reduce_dtype, self._reduce_numel):
            self._hand_over()
            self._reduce_throttle.wait_for_room()
            rows = [self._take_gradient(weight, dtype) for weight in members]
            self._reduction = Reduction(members, rows, self._peers.group)

    def _take_gradient(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        if weight not in self._gradients:  # if it comes later it is reduced then, and the two add up
            return torch.zeros(self._peers.world, weight.shard_numel, dtype=dtype, device=weight.device)
        self._gradient_numel -= weight.numel
        return self._gradients.pop(weight)

    def _hand_over(self) -> None:
        reduction, self._reduction = self._reduction, None
        if reduction is not None:
            shards = reduction.shard_gradients()
            with in_turn_with(self._engine.gradient_stream):
                self._engine.accept_gradients(reduction.weights, shards)


def _gather_dtype(weight: Weight) -> torch.dtype:
    return weight.comm_dtype or weight.dtype
