"""On gloo, `ReduceOp.AVG` sums in a reduce-scatter, so FSDP2 gradients are world-size times too large.

Gloo's reduce-scatter ignores the reduction altogether: `MAX`, `MIN` and `PRODUCT` give a sum too. Before 2.8
its all-reduce raises "Cannot use ReduceOp.AVG with Gloo", which stops HSDP.

For those reduce-scatters we all-reduce and keep this rank's part. For that all-reduce we sum and divide. Sums
and other backends take torch's path. This patch mends the calls of `torch.distributed`, which FSDP2 uses, and
`gloo_avg_functional` mends the functional collectives.

- A learning rate that was tuned on the too-large gradients may need to change.
- Before 2.8, a coalesced all-reduce still raises for `AVG`.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_GROUP = "torch.distributed.distributed_c10d:ProcessGroup"


def _is_ignored(group: Any, args: tuple[Any, ...]) -> bool:
    """Whether this is `(outputs, inputs, options)`, as `torch.distributed` calls it, and gloo would sum."""
    from compat.patches.dtensor._gloo import runs_on_gloo

    dist = torch.distributed
    if len(args) != 3 or not isinstance(args[2], dist.ReduceScatterOptions):
        return False
    if not isinstance(args[0], torch.Tensor) and not args[0]:
        return False
    output = args[0] if isinstance(args[0], torch.Tensor) else args[0][0]
    is_sum = args[2].reduceOp == dist.ReduceOp.SUM
    return not is_sum and runs_on_gloo(group, output.device.type)


def _honour_op(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from compat.patches.dtensor._gloo import reduce_scatter

    if not _is_ignored(args[0], args[1:]):
        return original(*args, **kwargs)
    group, outputs, inputs, options = args
    if group.size() > 1:
        mattered("gloo_avg", "a reduce-scatter on gloo would have summed, whatever it was asked for")
    if isinstance(outputs, torch.Tensor):
        outputs, inputs = [outputs], [inputs]
    wholes = [whole if isinstance(whole, torch.Tensor) else torch.stack(whole) for whole in inputs]
    return reduce_scatter(group, outputs, wholes, options.reduceOp, options.timeout)


def _average_by_sum(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dist = torch.distributed
    if (
        len(args) == 3
        and isinstance(args[2], dist.AllreduceOptions)
        and args[2].reduceOp == dist.ReduceOp.AVG
    ):
        from compat.patches.dtensor._gloo import all_reduce_mean, runs_on_gloo

        group, tensors, options = args
        if runs_on_gloo(group, tensors[0].device.type):
            return all_reduce_mean(group, tensors, options.timeout)
    return original(*args, **kwargs)


def _probe() -> list[float]:
    dist = torch.distributed
    results = []
    for op in (dist.ReduceOp.AVG, dist.ReduceOp.MAX):
        output = torch.zeros(1)
        dist.reduce_scatter_tensor(output, torch.full((2,), dist.get_rank() + 1.0), op=op)
        results.append(output.item())
    return results


PATCH = Patch(
    name="gloo_avg",
    summary="Gloo's reduce-scatter sums when asked to average, so FSDP2 gradients are too large",
    range=">=2.6,<2.9",
    upstream="https://github.com/pytorch/pytorch/pull/149781",
    edits=(
        Wrap(f"{_GROUP}._reduce_scatter_base", _honour_op),
        Wrap(f"{_GROUP}.reduce_scatter_tensor_coalesced", _honour_op),
        Wrap(f"{_GROUP}.reduce_scatter", _honour_op),
        Wrap(f"{_GROUP}.allreduce", _average_by_sum, range="<2.8"),
    ),
    probe=Probe(_probe, [1.5, 2.0], ranks=2),
)
