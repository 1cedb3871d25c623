"""FSDP2 gives wrong gradients, or hangs, when ranks use different parameters of one module, such as experts.

Each rank packs the gradients that it has into one buffer, and the reduction takes the buffers to be alike. So
it adds one parameter's gradient to another's.

We have the ranks exchange a flag for each parameter. Each parameter gets the mean over all ranks, with zeros
from those that did not use it. One that no rank used keeps `None`, and so gets no weight decay.

If some rank used each trainable parameter in the module's last reduction, the flags travel in the
reduce-scatter's own buffer, and only a rank that lacks a gradient waits to read them. Otherwise they take a
small all-reduce first, for which the host waits. That is also so in a module's first reduction, with a
deferred all-reduce, and with a custom hook or collective.

- The patch must be on for all ranks or for none.
- It does nothing under `set_reduce_scatter_unused_params(True)`, where torch sends zeros itself. Nor does it
  act in a backward that is traced or captured in a CUDA graph, whose layout is fixed.
- All ranks must run the same sharded modules, so shard a module that holds all the experts, and not each
  expert. Otherwise the backward raises if those modules have the same size. If they do not, or a rank skips
  one, the forward's all-gathers already fail or hang. Only a further collective before every gather could
  show that.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Splice, Wrap
from compat._engine.errors import Mismatch
from compat._engine.versions import torch_matches
from compat.autograd import compiled_autograd_enabled
from compat.patches.data_parallel._fsdp_probe import TwoExperts, first_gradient, shard

_FSDP = "torch.distributed.fsdp._fully_shard"
_REDUCTION_BEGINS = "self._training_state = TrainingState.POST_BACKWARD"
_COMPILES_HOOKS = torch_matches("<2.12")


def _is_traced() -> bool:
    """A traced reduction has one layout, which no rank can change."""
    return torch.compiler.is_dynamo_compiling() or (_COMPILES_HOOKS and compiled_autograd_enabled())


def _note_backward(original: Callable[..., None], self: Any, *args: Any) -> None:
    if not _is_traced():
        from compat.patches.data_parallel._parameter_use import note_backward

        note_backward(self)
    original(self, *args)


def _call_before_reduction(tree: ast.FunctionDef, hook_name: str) -> None:
    """A wrapper would also run when another patch puts the reduction off."""
    for node in ast.walk(tree):
        body = node.body if isinstance(node, ast.FunctionDef | ast.With) else []
        for place, statement in enumerate(body):
            if isinstance(statement, ast.Assign) and ast.unparse(statement) == _REDUCTION_BEGINS:
                body.insert(place, ast.parse(f"{hook_name}(self)").body[0])
                return
    raise Mismatch(_REDUCTION_BEGINS, "no such statement")


def _agree_on_gradients(group: Any) -> None:
    torch_fills = getattr(group, "reduce_scatter_unused_params", False)
    if group.reduce_grads and not torch_fills and not _is_traced():
        from compat.patches.data_parallel._parameter_use import agree_on_gradients

        agree_on_gradients(group)


def _reduce_with_flags(
    original: Callable[..., Any],
    fsdp_params: list[Any],
    unsharded_grads: list[torch.Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not _is_traced():
        from compat.patches.data_parallel._parameter_use import add_flags

        fsdp_params = add_flags(fsdp_params, unsharded_grads)
    return original(fsdp_params, unsharded_grads, *args, **kwargs)


def _end_backward(original: Callable[..., None], self: Any) -> None:
    original(self)
    if not _is_traced():
        from compat.patches.data_parallel._parameter_use import end_backward

        end_backward(self._comm_ctx)


def _probe() -> list[float | None]:
    model = shard(TwoExperts())
    model(torch.ones(1, 2), torch.distributed.get_rank()).backward()
    return [first_gradient(parameter) for parameter in model.parameters()]


PATCH = Patch(
    name="fsdp_experts_by_rank",
    summary="FSDP2 silently mixes up gradients, or hangs, when ranks use different parameters",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/158719",
    edits=(
        # In place, which puts these wrappers beneath the decorator that keeps Dynamo out.
        Wrap(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.pre_backward", _note_backward, in_place=True),
        Wrap(
            f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback", _end_backward, in_place=True
        ),
        Splice(
            f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_backward",
            _call_before_reduction,
            _agree_on_gradients,
        ),
        Wrap(f"{_FSDP}._fsdp_param_group:foreach_reduce", _reduce_with_flags),
    ),
    probe=Probe(_probe, [0.5, 0.5], ranks=2),
    probe_needs=("gloo_avg",),
)
