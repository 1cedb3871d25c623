"""One asynchronous collective over several weights. A bucket has one row for each rank."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from compat.zero3._ledger import Ledger
from compat.zero3._weight import Weight

# Recent torch releases warn about the longer names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def split_into_buckets(
    weights: Iterable[Weight], dtype_of: Callable[[Weight], torch.dtype], capacity: int
) -> Iterator[tuple[list[Weight], torch.dtype]]:
    """Buckets of one dtype and at most `capacity` elements. A larger weight travels alone."""
    filling: dict[torch.dtype, tuple[list[Weight], int]] = {}
    for weight in weights:
        dtype = dtype_of(weight)
        members, numel = filling.get(dtype, ([], 0))
        if members and numel + weight.numel > capacity:
            yield members, dtype
            members, numel = [], 0
        members.append(weight)
        filling[dtype] = members, numel + weight.numel
    for dtype, (members, _) in filling.items():
        yield members, dtype


class Gather:
    def __init__(
        self, weights: list[Weight], dtype: torch.dtype, group: dist.ProcessGroup | None, ledger: Ledger
    ) -> None:
        self._ledger = ledger
        self._world = dist.get_world_size(group)
        starts = itertools.accumulate((weight.shard_numel for weight in weights), initial=0)
        self._starts = dict(zip(weights, starts, strict=False))
        self._versions = {weight: weight.shard_version for weight in weights}
        shards = [weight.shard.to(weight.device, dtype, non_blocking=True) for weight in weights]
        rows = shards[0].new_empty(self._world, sum(weight.shard_numel for weight in weights))
        mine = torch.cat(shards, out=rows[dist.get_rank(group)])
        self._buffer = rows.view(-1).data
        ledger.note_allocation(rows)
        self._works: list[Any]
        if rows.device.type == "cpu":
            # gloo's all-gather goes through a second buffer; broadcasts land in place.
            sources = dist.get_process_group_ranks(group or dist.group.WORLD)
            self._works = [
                dist.broadcast(row, source, group, async_op=True)
                for row, source in zip(rows, sources, strict=True)
            ]
        else:
            self._works = [_all_gather(self._buffer, mine, group, async_op=True)]

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def is_stale(self, weight: Weight) -> bool:
        """Whether the weight has been written since, as under `GatheredParameters` in a forward."""
        return weight.shard_version != self._versions[weight]

    def take(self, weight: Weight, again: bool) -> torch.Tensor:
        """The whole weight, in a storage of its own. Pass `again` if it will be taken once more."""
        self.wait()
        whole = self._buffer
        if again or len(self._starts) > 1 or whole.dtype != weight.dtype:
            rows = whole.view(self._world, -1).narrow(1, self._starts[weight], weight.shard_numel)
            whole = whole.new_empty(rows.numel(), dtype=weight.dtype)
            whole.view(rows.shape).copy_(rows)
            self._ledger.note_allocation(whole)
        # Drops the padding without making a view. The version counter starts afresh.
        return whole.resize_(weight.shape).data


def as_rows(weight: Weight, grad: torch.Tensor, dtype: torch.dtype, world: int) -> torch.Tensor:
    """This rank's share of the mean gradient, copied and padded to one row for each rank."""
    flat = grad.new_empty(world * weight.shard_numel, dtype=dtype)
    torch.div(grad.to(dtype), world, out=flat[: weight.numel].view(weight.shape))
    if flat.numel() > weight.numel:
        flat[weight.numel :].zero_()
    return flat.view(world, weight.shard_numel)


class Reduction:
    def __init__(
        self, weights: list[Weight], rows: list[torch.Tensor], group: dist.ProcessGroup | None
    ) -> None:
        self.weights = weights
        sent = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
        rows.clear()
        self._work: Any
        if sent.device.type == "cpu":
            # gloo's reduce-scatter is a blocking all-reduce, which moves twice the bytes.
            self._received = torch.empty_like(sent)
            self._work = dist.all_to_all_single(self._received, sent, group=group, async_op=True)
        else:
            self._received = sent.new_empty(1, sent.shape[1])
            self._work = _reduce_scatter(self._received[0], sent.view(-1), group=group, async_op=True)

    def shard_gradients(self) -> list[torch.Tensor]:
        self._work.wait()
        total, *others = self._received
        for row in others:
            total += row
        return list(total.split([weight.shard_numel for weight in self.weights]))
