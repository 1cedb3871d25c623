"""Under `loss_parallel`, any loss but a plain cross-entropy gets a wrong gradient: distillation, for one.

Torch does the backward of `log_softmax` inside that of `nll_loss`, and then skips it, whatever else used the
log-probabilities.

We skip it only for a gradient that comes straight from `nll_loss`. Otherwise we run it, with one all-reduce
of a number for each row. That leaves the part from `nll_loss` alone, since its rows add up to zero. Where
`nll_loss` did not get its input straight from `log_softmax`, we keep the two backwards apart.

A plain cross-entropy is bit-identical to stock torch's, also if the log-probabilities are cast or offloaded
on their way to `nll_loss`. Two `nll_loss` calls on the same log-probabilities equal it only to rounding.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches import _dtensor

_MODULE = "torch.distributed.tensor.parallel.loss"
_SOURCE = "_compat_source"


def _holder(tensor: Any) -> Any:
    """The storage, which views share, unless this is a trace."""
    local = tensor._local_tensor
    return local.untyped_storage() if type(local) is torch.Tensor else local


def _marked(tensor: Any, source: str) -> Any:
    setattr(_holder(tensor), _SOURCE, source)
    return tensor


def _source(tensor: Any) -> str | None:
    return getattr(_holder(tensor), _SOURCE, None)


@_dtensor.never_compiled
def _log_softmax(original: Callable[..., Any], op_call: Any, args: Any, kwargs: Any) -> Any:
    logits, dim, *rest = args
    if dim < 0:  # which torch refuses before 2.8
        dim += logits.ndim
    return _marked(original(op_call, (logits, dim, *rest), kwargs), "log_softmax")


def _keep_mark(results: Any, gradients: Any) -> None:
    if gradients[0] is not None and _source(gradients[0]) == "nll_loss":
        _marked(results[0], "nll_loss")


def _follows_log_softmax() -> bool:
    """By the autograd graph, since a copy has no mark. Offloading makes one, as does autocast on CUDA."""
    node: Any = torch._C._current_autograd_node()
    if type(node).__name__ not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return False
    earlier = node.next_functions[0][0]
    cast = earlier if type(earlier).__name__ == "ToCopyBackward0" else None
    if type(cast.next_functions[0][0] if cast else earlier).__name__ != "LogSoftmaxBackward0":
        return False
    if cast:
        cast.register_hook(_keep_mark)
    return True


@_dtensor.never_compiled
def _nll_loss_backward(original: Callable[..., Any], op_call: Any, args: Any, kwargs: Any) -> Any:
    gradient, log_probabilities, *rest = args
    if _source(log_probabilities) == "log_softmax" or _follows_log_softmax():
        return _marked(original(op_call, args, kwargs), "nll_loss")
    # Torch adds the exponential of this input for log_softmax, and uses no other value of it.
    return original(op_call, (gradient, torch.full_like(log_probabilities, -torch.inf), *rest), kwargs)


@_dtensor.never_compiled
def _log_softmax_backward(original: Callable[..., Any], op_call: Any, args: Any, kwargs: Any) -> Any:
    from torch.distributed import _functional_collectives as collectives

    gradient, output, dim, input_dtype = args
    if _source(gradient) == "nll_loss":
        return original(op_call, args, kwargs)
    mesh, wide = output.device_mesh, torch.promote_types(output.dtype, torch.float32)
    local = gradient.redistribute(mesh, output.placements)._local_tensor
    total = local.sum(dim, keepdim=True, dtype=wide)
    for axis, placement in enumerate(output.placements):
        if placement.is_shard(dim % output.ndim):
            total = collectives.wait_tensor(collectives.all_reduce(total, "sum", (mesh, axis)))
    result = (local - output._local_tensor.to(wide).exp() * total).contiguous()
    mattered("loss_parallel_gradient", "loss_parallel would have skipped the backward of a log_softmax")
    whole = type(output).from_local(
        result, mesh, output.placements, run_check=False, shape=output.shape, stride=output.stride()
    )
    return whole.to(input_dtype)


def _keep_other_handlers(original: Callable[..., None]) -> None:
    original()
    _dtensor.restore_handlers()  # it has taken out whatever handled its ops


def _probe() -> torch.Tensor:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import loss_parallel

    mesh = init_device_mesh("cpu", (1,))
    logits: Any = distribute_tensor(torch.zeros(1, 2), mesh, [Shard(1)]).requires_grad_()
    teacher = distribute_tensor(torch.tensor([[0.75, 0.25]]), mesh, [Shard(1)])
    with loss_parallel():
        (-teacher * logits.log_softmax(1)).sum().backward()
    return logits.grad.full_tensor()  # type: ignore[no-any-return]


PATCH = Patch(
    name="loss_parallel_gradient",
    summary="Under loss_parallel, any loss but a plain cross-entropy gets a wrong gradient",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/190746",
    # In place, since a table holds the handlers.
    edits=(
        Wrap(f"{_MODULE}:_log_softmax_handler", _log_softmax, in_place=True),
        Wrap(f"{_MODULE}:_nll_loss_backward_handler", _nll_loss_backward, in_place=True),
        Wrap(f"{_MODULE}:_log_softmax_backward_handler", _log_softmax_backward, in_place=True),
        Wrap(f"{_MODULE}:_disable_custom_loss_ops", _keep_other_handlers),
    ),
    probe=Probe(_probe, [[-0.25, 0.25]], ranks=1),
    changes_compiled_code=True,
)
