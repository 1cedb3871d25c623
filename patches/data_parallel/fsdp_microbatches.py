"""FSDP2 raises, or mixes up gradients, when the microbatches of a step use different parameters.

With gradient sync off it keeps gradients in `reduce_dtype`. A parameter that is first used in the last
microbatch still has `param_dtype`, and the reduction raises
"FSDP reduce-scatter expects uniform gradient dtype".

With `set_requires_all_reduce(False)`, HSDP keeps one flat sum of the parameters that had gradients, and adds
the next microbatch to it whichever those are. If there are none, the sum is left for the next step.

We upcast the late gradient. We give zero gradients to the parameters of the sum that lack one, and lay the
sum out anew for those that join it. A parameter that no microbatch used still gets no gradient. On 2.6 and
2.7 the patch also lets HSDP run on the CPU.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._fsdp import give_zero_gradient, has_gradient, is_deferred
from compat.patches.data_parallel._fsdp_probe import TwoExperts, first_gradient, let_fsdp_run_on_cpu, shard

_FSDP = "torch.distributed.fsdp._fully_shard"
_MIXED_UP = "HSDP's deferred all-reduce would have misplaced the gradients of an earlier microbatch"


def _include_deferred(original: Callable[..., None], self: Any, *args: Any) -> None:
    deferred = self._partial_reduce_output
    will_reduce = deferred is not None and self.reduce_grads and not torch.compiler.is_dynamo_compiling()
    if will_reduce and (self.all_reduce_grads or any(map(has_gradient, self.fsdp_params))):
        for parameter in self.fsdp_params:
            if is_deferred(parameter, deferred) and not has_gradient(parameter):
                give_zero_gradient(parameter)
                mattered("fsdp_microbatches", _MIXED_UP)
    original(self, *args)


def _finish_idle_groups(original: Callable[..., None], self: Any) -> None:
    """Torch 2.6 passes over the children that did not run."""
    for state in self._state_ctx.all_states:
        group = state._fsdp_param_group
        if group and group._partial_reduce_output is not None and group._training_state.name == "IDLE":
            group.post_backward()
    original(self)


def _laid_out_for(parameters: list[Any], deferred: torch.Tensor, stream: Any) -> torch.Tensor:
    old = [parameter for parameter in parameters if is_deferred(parameter, deferred)]
    if len(old) in (0, len(parameters)):  # none, if the sum is older than this patch
        return deferred
    mattered("fsdp_microbatches", _MIXED_UP)
    sizes = {parameter: parameter.padded_sharded_param_size.numel() for parameter in parameters}
    parts = dict(zip(old, deferred.split([sizes[parameter] for parameter in old]), strict=True))
    with torch.get_device_module(deferred.device).stream(stream):
        return torch.cat([parts[p] if p in parts else deferred.new_zeros(size) for p, size in sizes.items()])


def _reduce(
    original: Callable[..., Any],
    fsdp_params: list[Any],
    unsharded_grads: list[torch.Tensor],
    reduce_scatter_group: Any,
    reduce_scatter_stream: Any,
    *args: Any,
) -> Any:
    wide = fsdp_params[0].reduce_dtype
    if len(dtypes := {gradient.dtype for gradient in unsharded_grads}) > 1 and wide in dtypes:
        unsharded_grads[:] = [gradient.to(wide) for gradient in unsharded_grads]
        mattered("fsdp_microbatches", "FSDP2 would have raised for a parameter new in the last microbatch")
    if torch.compiler.is_dynamo_compiling():
        return original(fsdp_params, unsharded_grads, reduce_scatter_group, reduce_scatter_stream, *args)
    # The deferred sum is the only tensor among these, and its position differs between releases.
    rest = [
        _laid_out_for(fsdp_params, arg, reduce_scatter_stream) if isinstance(arg, torch.Tensor) else arg
        for arg in args
    ]
    results = original(fsdp_params, unsharded_grads, reduce_scatter_group, reduce_scatter_stream, *rest)
    if (deferred := results[-1]) is not None:
        for parameter in fsdp_params:
            parameter._compat_deferred = weakref.ref(deferred)
    return results


def _give_cpu_an_event(original: Callable[..., Any], *args: Any) -> Any:
    """Before 2.8, HSDP insists on an event for its all-reduce, and the CPU's stream records none."""
    *earlier, all_reduced, event, deferred = original(*args)
    if all_reduced is not None and event is None:
        event = torch.cpu.Event()
    return (*earlier, all_reduced, event, deferred)


def _probe() -> list[list[float | None]]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    let_fsdp_run_on_cpu()
    mixed, hybrid = shard(TwoExperts(), mixed_precision=True), TwoExperts()
    fully_shard(hybrid, mesh=init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicate", "shard")))
    gradients = []
    for model, switch in ((mixed, "set_requires_gradient_sync"), (hybrid, "set_requires_all_reduce")):
        for expert in range(2):
            getattr(model, switch)(expert == 1)
            model(torch.full((1, 2), 1.0 + expert), expert).backward()
        gradients.append([first_gradient(parameter) for parameter in model.parameters()])
    return gradients


PATCH = Patch(
    name="fsdp_microbatches",
    summary="FSDP2 raises, or HSDP mixes up gradients, when microbatches use different parameters",
    range=">=2.6,<2.15",
    upstream="https://github.com/pytorch/pytorch/pull/196996",
    edits=(
        Wrap(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_backward", _include_deferred),
        Wrap(f"{_FSDP}._fsdp_param_group:foreach_reduce", _reduce),
        Wrap(f"{_FSDP}._fsdp_param_group:foreach_reduce", _give_cpu_an_event, range="<2.8"),
        Wrap(
            f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback",
            _finish_idle_groups,
            range="<2.7",
        ),
    ),
    probe=Probe(_probe, [[1.0, 2.0], [1.0, 2.0]], ranks=1),
    probe_needs=("gloo_avg",),
)
