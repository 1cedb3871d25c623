"""A module under `fully_shard` that returns a dataclass gets no gradients.

FSDP2 hooks the tensors that a module returns, and looks for them only in containers that pytree knows. With
no hook it neither gathers the parameters for the backward nor reduces their gradients. And a module whose
differentiable inputs are all in other containers stays gathered until the whole backward ends.

We also look in dataclasses and in subclasses of `dict`, `list` and `tuple`. We hook only what the module
computed: a hook on a tensor that it merely hands on would gather it again after its backward. We reshard a
module when the backward reaches its inputs in such containers, which it gets unchanged.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._fsdp import differentiable_tensors, is_in_backward, needs_grad
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_FSDP = "torch.distributed.fsdp._fully_shard"
# The key under which an autograd node lists the groups that returned its result.
_RETURNED_BY = "compat_returned_by"


def _hidden_tensors(leaves: list[Any]) -> list[Any]:
    containers = [
        leaf
        for leaf in leaves
        if isinstance(leaf, (dict, list, tuple)) or hasattr(type(leaf), "__dataclass_fields__")
    ]
    return differentiable_tensors(containers) if containers else []


def _needs_hook(group: Any, tensor: Any) -> bool:
    if group is None or torch.compiler.is_dynamo_compiling():
        return True
    if tensor.grad_fn is not None:
        return tensor.grad_fn._sequence_nr() >= getattr(group, "_compat_first_node", 0)
    # A hook on a parameter lasts for all later steps.
    is_own = any(tensor is getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params)
    return is_own and not any(
        getattr(hook, "__name__", "") == "_pre_backward" for hook in (tensor._backward_hooks or {}).values()
    )


def _hook_hidden_outputs(original: Callable[..., Any], self: Any, output: Any) -> Any:
    if not torch.is_grad_enabled():
        return original(self, output)
    group, leaves = self._fsdp_param_group, tree_leaves(output)
    visible = list(filter(needs_grad, leaves))
    if hidden := [tensor for tensor in _hidden_tensors(leaves) if _needs_hook(group, tensor)]:
        original(self, hidden)
        if not visible:
            mattered("fsdp_dataclass_output", "FSDP2 would have missed all the outputs of a module")
    if not torch.compiler.is_dynamo_compiling():
        for tensor in visible + hidden:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata.setdefault(_RETURNED_BY, set()).add(id(group))
    return original(self, output)


def _finish_at(group: Any, inputs: list[Any]) -> None:
    """Autograd runs the newest nodes first, so it reaches an input's node after all those of the module."""

    def finish(gradients: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and group._training_state.name == "PRE_BACKWARD":
            group.post_backward()

    for node in {tensor.grad_fn for tensor in inputs} - {None}:
        # At its own earlier result the module's backward goes on.
        if id(group) not in node.metadata.get(_RETURNED_BY, ()):
            node.register_prehook(finish)


def _hook_hidden_inputs(original: Callable[..., Any], self: Any, args: Any, kwargs: Any) -> Any:
    result = original(self, args, kwargs)
    if torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling():
        self._compat_first_node = torch.autograd._get_sequence_nr()
        leaves = tree_leaves((args, kwargs))
        # One input that torch has hooked is enough, and a recomputation's nodes are out of order.
        if not any(map(needs_grad, leaves)) and not is_in_backward():
            _finish_at(self, _hidden_tensors(leaves))
    return result


@dataclasses.dataclass
class _Output:
    logits: torch.Tensor


class _ReturnsDataclass(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = ones_linear()

    def forward(self, x: torch.Tensor) -> _Output:
        return _Output(self.layer(x))


def _probe() -> float | None:
    model = shard(_ReturnsDataclass())
    weight = model.layer.weight
    model(torch.ones(1, 2)).logits.sum().backward()
    return first_gradient(weight)


PATCH = Patch(
    name="fsdp_dataclass_output",
    summary="An FSDP2 module that returns a dataclass gets no gradients",
    range=">=2.6,<2.12",
    upstream="https://github.com/pytorch/pytorch/pull/173415",
    edits=(
        Wrap(f"{_FSDP}._fsdp_state:FSDPState._register_pre_backward_hook", _hook_hidden_outputs),
        Wrap(f"{_FSDP}._fsdp_param_group:FSDPParamGroup._register_post_backward_hook", _hook_hidden_inputs),
    ),
    probe=Probe(_probe, 1.0, ranks=1),
)
