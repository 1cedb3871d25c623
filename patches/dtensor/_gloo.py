"""Collectives on gloo for reductions other than a sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist


def runs_on_gloo(group: Any, device_type: str) -> bool:
    if not any(device.type == device_type for device in group._device_types):
        return False
    backend = group._get_backend(torch.device(device_type))
    backend = getattr(backend, "wrapped_pg", backend)  # debug mode wraps it
    return dist.is_gloo_available() and isinstance(backend, dist.ProcessGroupGloo)


def mean_from_sum(total: torch.Tensor, ranks: int) -> torch.Tensor:
    is_integer = not (total.is_floating_point() or total.is_complex())
    return total.div(ranks, rounding_mode="trunc" if is_integer else None)


class _WorkThenFinish(dist.Work):
    """Like gloo's own reduce-scatter, it fills the outputs when it is waited for."""

    def __init__(self, works: list[dist.Work], finish: Callable[[], None]) -> None:
        super().__init__()
        self._works = works
        self._finish: Callable[[], None] | None = finish

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        for work in self._works:
            work.wait(*args, **kwargs)
        if self._finish is not None:
            self._finish()
            self._finish = None
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works) and self.wait()


def reduce_scatter(
    group: Any, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], op: Any, timeout: Any
) -> dist.Work:
    """All-reduce a copy of each input and keep this rank's part, which is also how gloo does it."""
    ranks, is_mean = group.size(), op == dist.ReduceOp.AVG
    for output, whole in zip(outputs, inputs, strict=True):
        if whole.numel() != output.numel() * ranks or whole.dtype != output.dtype:
            raise ValueError(
                f"a reduce-scatter on {ranks} ranks into {output.numel()} elements of {output.dtype} needs "
                f"{output.numel() * ranks} of that dtype, not {whole.numel()} of {whole.dtype}"
            )
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.SUM) if is_mean else op  # older gloo refuses AVG
    options.timeout = timeout
    totals = [whole.detach().clone(memory_format=torch.contiguous_format) for whole in inputs]

    @torch.no_grad()
    def finish() -> None:
        for output, total in zip(outputs, totals, strict=True):
            part = total.view(ranks, *output.shape)[group.rank()]
            output.copy_(mean_from_sum(part, ranks) if is_mean else part)

    return _WorkThenFinish([group.allreduce([total], options) for total in totals], finish)


def all_reduce_mean(group: Any, tensors: list[torch.Tensor], timeout: Any) -> dist.Work:
    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp(dist.ReduceOp.SUM), timeout

    @torch.no_grad()
    def finish() -> None:
        for tensor in tensors:
            tensor.copy_(mean_from_sum(tensor, group.size()))

    return _WorkThenFinish([group.allreduce(tensors, options)], finish)
