"""What the FSDP2 patches share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def groups_of(state: Any) -> list[Any]:
    """Later releases give one module several groups, and then raise for the old name."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def has_gradient(parameter: Any) -> bool:
    """Whether an `FSDPParam` holds a gradient that is still to be reduced."""
    if not hasattr(parameter, "_unsharded_param"):  # it has never been gathered
        return False
    accumulated = getattr(parameter, "unsharded_accumulated_grad", None)  # gone from 2.15
    return accumulated is not None or parameter._unsharded_param.grad is not None


def awaits_reduction(group: Any) -> bool:
    """Whether this rank, or any other that ran the same backward, may hold gradients of the group."""
    return getattr(group, "_compat_ran_backward", False) or any(map(has_gradient, group.fsdp_params))


def is_deferred(parameter: Any, deferred: torch.Tensor) -> bool:
    """Before 2.15: whether the parameter is part of this sum, which HSDP has yet to all-reduce."""
    return hasattr(parameter, "_compat_deferred") and parameter._compat_deferred() is deferred


def give_zero_gradient(parameter: Any) -> None:
    whole = parameter._unsharded_param
    whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))


def has_real_peers(process_group: Any) -> bool:
    """False for one rank, and for the stand-in backends with which jobs are simulated."""
    backend = torch.distributed.get_backend(process_group)
    return process_group.size() > 1 and "fake" not in backend and "threaded" not in backend


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _contents(values: list[Any], seen: dict[int, Any]) -> Iterator[Any]:
    for value in values:
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            if hasattr(type(value), "__dataclass_fields__"):
                fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
                yield from _contents(tree_leaves(fields), seen)
            if isinstance(value, dict | list | tuple):
                members = [*value.values()] if isinstance(value, dict) else [*value]
                yield from _contents(tree_leaves(members), seen)


def needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def differentiable_tensors(values: list[Any]) -> list[torch.Tensor]:
    """Each one among the values, also in dataclasses and in subclasses of dict, list and tuple."""
    return list(filter(needs_grad, _contents(values, {})))
