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


class Peers:
    """A process group, with the facts that torch would look up anew for each collective."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.global_ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.world = len(self.global_ranks)


class Gather:
    """With a `ledger`, its buffers count as gathered memory."""

    def __init__(
        self, weights: list[Weight], dtype: torch.dtype, peers: Peers, ledger: Ledger | None
    ) -> None:
        self._ledger = ledger
        *starts, width = itertools.accumulate((weight.shard_numel for weight in weights), initial=0)
        self._starts = dict(zip(weights, starts, strict=True))
        self._versions = {weight: weight.shard_version for weight in weights}
        shards = [_shard_as(dtype, weight) for weight in weights]
        self._buffer = shards[0].new_empty(peers.world, width)
        rows = self._buffer.unbind()
        mine = torch.cat(shards, out=rows[peers.rank])
        self._count(self._buffer)
        self._works: list[Any]
        if mine.is_cpu:
            # gloo's all-gather goes through a second buffer; broadcasts land in place.
            self._works = [
                dist.broadcast(row, source, peers.group, async_op=True)
                for row, source in zip(rows, peers.global_ranks, strict=True)
            ]
        else:
            self._works = [_all_gather(self._buffer.view(-1), mine, peers.group, async_op=True)]

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def is_stale(self, weight: Weight) -> bool:
        """Whether the weight has been written since, as under `GatheredParameters` in a forward."""
        return weight.shard_version != self._versions[weight]

    def take(self, weight: Weight, again: bool) -> torch.Tensor:
        """The whole weight, in a storage of its own. Pass `again` if it will be taken once more."""
        self.wait()
        if self._buffer.dtype != weight.dtype:
            columns = self._buffer.narrow(1, self._starts[weight], weight.shard_numel)
            whole = self._count(columns.to(weight.dtype, memory_format=torch.contiguous_format))
        elif again or len(self._starts) > 1:
            whole = self._count(self._buffer.narrow_copy(1, self._starts[weight], weight.shard_numel))
        else:
            whole = self._buffer.data
        # Drops the padding without making a view. The version counter starts afresh.
        return whole.resize_(weight.shape).data

    def _count(self, allocated: torch.Tensor) -> torch.Tensor:
        if self._ledger is not None:
            self._ledger.note_allocation(allocated)
        return allocated


def _shard_as(dtype: torch.dtype, weight: Weight) -> torch.Tensor:
    shard = weight.shard
    if shard.dtype == dtype and shard.device == weight.device:
        return shard
    return shard.to(weight.device, dtype, non_blocking=True)


def as_rows(weight: Weight, grad: torch.Tensor, dtype: torch.dtype, world: int) -> torch.Tensor:
    """This rank's share of the mean gradient, copied and padded to one row for each rank."""
    if grad.dtype != dtype:
        grad = grad.to(dtype)
    padding = world * weight.shard_numel - weight.numel
    if not padding and grad.is_contiguous():
        return grad.view(world, weight.shard_numel).div(world)
    flat = grad.new_empty(world * weight.shard_numel)
    torch.div(grad, world, out=flat[: weight.numel].view(weight.shape))
    if padding:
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
        if sent.is_cpu:
            # gloo's reduce-scatter is a blocking all-reduce, which moves twice the bytes.
            self._received = torch.empty_like(sent)
            self._work = dist.all_to_all_single(self._received, sent, group=group, async_op=True)
        else:
            self._received = sent.new_empty(1, sent.shape[1])
            self._work = _reduce_scatter(self._received[0], sent.view(-1), group=group, async_op=True)

    def shard_gradients(self) -> list[torch.Tensor]:
        self._work.wait()
        total, *others = self._received.unbind()
        for row in others:
            total.add_(row)
        return list(total.split_with_sizes([weight.shard_numel for weight in self.weights]))
