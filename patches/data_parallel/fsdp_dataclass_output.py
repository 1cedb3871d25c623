"""A module under `fully_shard` that returns a dataclass gets no gradients.

FSDP2 hooks the tensors that a module returns, and looks for them only in containers that pytree knows. With
no hook it neither gathers the parameters for backward nor reduces their gradients. We also look in
dataclasses and in subclasses of dict, list and tuple.

A module whose differentiable inputs are all in dataclasses stays gathered until the whole backward ends. We
hook those inputs too. The module still gets the caller's own object, so that changes to it are not lost.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat.patches.data_parallel._fsdp_probe import first_gradient, ones_linear, shard

_FSDP = "torch.distributed.fsdp._fully_shard"
_LENT = "_compat_lent_fields"


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _opaque_containers(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, (dict, list, tuple)) or _is_dataclass(leaf)]


def _contents(values: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """The values and all that they hold, each once."""
    for value in values:
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            if _is_dataclass(value):
                yield from _contents(tree_leaves(_fields(value)), seen)
            if isinstance(value, dict | list | tuple):
                yield from _contents(
                    tree_leaves([*value.values()] if isinstance(value, dict) else [*value]), seen
                )


def _hook_hidden_outputs(original: Callable[..., Any], self: Any, output: Any) -> Any:
    if torch.is_grad_enabled() and (containers := _opaque_containers(tree_leaves(output))):
        hidden = [value for value in _contents(containers, {}) if _needs_grad(value)]
        original(self, hidden)
        if hidden and not any(map(_needs_grad, tree_leaves(output))):
            mattered("fsdp_dataclass_output", "FSDP2 would have missed all the outputs of a module")
    return original(self, output)


def _hook_hidden_inputs(original: Callable[..., Any], self: Any, args: Any, kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    containers = _opaque_containers(leaves)
    # One hooked input is enough. A recomputation may stop before the fields are given back.
    if not containers or any(map(_needs_grad, leaves)) or torch._C._current_graph_task_id() != -1:
        return original(self, args, kwargs)
    fields = [
        (owner, name, value)
        for owner in filter(_is_dataclass, _contents(containers, {}))
        for name, value in _fields(owner).items()
        if _needs_grad(value)
    ]
    hooked, _ = original(self, tuple(tensor for _, _, tensor in fields), {})
    for (owner, name, tensor), alias in zip(fields, hooked, strict=True):
        object.__setattr__(owner, name, alias)  # the dataclass may be frozen
        vars(self).setdefault(_LENT, []).append((owner, name, tensor, alias))
    return args, kwargs


def _give_inputs_back(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(self, _LENT):
        for owner, name, tensor, alias in reversed(vars(self).pop(_LENT)):
            if getattr(owner, name, None) is alias:
                object.__setattr__(owner, name, tensor)
    return original(self, *args, **kwargs)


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
        Wrap(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_forward", _give_inputs_back),
    ),
    probe=Probe(_probe, 1.0, ranks=1),
)
