"""Give an optimizer exactly the entries that a loaded state dict has, for frozen parameters too."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from compat._engine.outcomes import mattered
from compat.patches.optimizers._late_step import needs_no_state, step_despite_gradients
from compat.patches.optimizers._lost_state import START_AFRESH, allow_updates, refuse_gaps, refuse_update
from compat.patches.optimizers._readings import fields_by_owner, is_nested, listed_names, parameters_by_name

# Torch's own way to take one optimizer's part from a state dict.
Split = Callable[[Any], dict[str, Any]]


def blank_like(saved: torch.Tensor, parameter: Any) -> torch.Tensor:
    """Zeros to load a saved tensor into. Raises `LookupError` if we cannot know how it is sharded."""
    if saved.shape == parameter.shape:
        return torch.zeros_like(parameter, dtype=saved.dtype)
    if hasattr(parameter, "placements"):
        raise LookupError(f"no layout is known for {saved.shape} beside a parameter of {parameter.shape}")
    return torch.zeros(saved.shape, dtype=saved.dtype, device=parameter.device)


def nest(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An entry from its flattened fields, in which a dot stands for an inner dict."""
    entry: dict[str, Any] = {}
    for key, value in fields.items():
        *parents, last = key.split(".")
        holder = entry
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = value
    return entry


def outline_from_rank0(state_dict: Any) -> Any:
    """Rank 0's state dict, with no data in its tensors on the other ranks, so that all make the same room.

    Torch broadcasts in this call too, so no rank can be making it alone.
    """
    is_source = torch.distributed.get_rank() == 0
    outline = [None]
    if is_source and not (is_nested(state_dict) and all(isinstance(key, int) for key in state_dict["state"])):
        outline = [tree_map_only(torch.Tensor, _outline, dict(state_dict))]
    torch.distributed.broadcast_object_list(outline, src=0)
    return state_dict if is_source or outline[0] is None else outline[0]


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if tensor.ndim else tensor.cpu()


def _forget(optimizer: Any, names: Iterable[str], parameters: Mapping[str, Any]) -> None:
    """Torch fills the gaps of a full state dict with what the optimizer has now."""
    for name in names:
        optimizer.state.pop(parameters[name], None)
        mattered("dcp_resume", f"{name} has no saved optimizer state, and starts afresh")


def _make_room(optimizer: Any, parameter: Any, entry: Any) -> bool:
    """Torch shards a full state dict by the optimizer's own entries. Returns whether there is one now."""
    if optimizer.state.get(parameter):
        return True
    try:
        room = tree_map_only(torch.Tensor, lambda t: blank_like(t, parameter) if t.ndim else t, entry)
    except LookupError:
        return False
    optimizer.state[parameter] = room
    return True


def _keep(optimizer: Any, result: Any, entries: Mapping[str, Any], info: Any) -> None:
    """Put into torch's result the entries that it dropped."""
    parameters = parameters_by_name(optimizer, info)
    if not info.strict:
        allow_updates(optimizer)
    for name, entry in entries.items():
        is_dropped, parameter = not result["state"].get(name), parameters[name]
        if info.fsdp_modules:
            can_keep = parameter.requires_grad
        else:
            can_keep = not info.full_state_dict or _make_room(optimizer, parameter, entry)
        if is_dropped and can_keep:
            result["state"][name] = entry
            mattered("dcp_resume", f"the resume would have dropped the optimizer state of {name}")
        elif is_dropped and info.strict:
            refuse_update(optimizer, name, parameter)


def _split_or_explain(split: Split, saved: Any, idle: list[str]) -> dict[str, Any]:
    try:
        return split(saved)
    except KeyError as error:  # later releases raise an error that names the option
        if not idle:
            raise
        raise KeyError(f"Missing optimizer state for {idle[0]} in the checkpoint. {START_AFRESH}") from error


def split_nested(split: Split, optimizer: Any, saved: Any, info: Any) -> dict[str, Any]:
    entries = saved["state"]
    if not any(isinstance(name, str) for name in entries):
        return split(saved)
    parameters = parameters_by_name(optimizer, info)
    # A name that the checkpoint's groups lack is another model's, and torch reports it.
    listed = listed_names(saved, parameters)
    idle = [name for name in listed if parameters[name].requires_grad and name not in entries]
    if info.full_state_dict and not info.fsdp_modules:
        step_despite_gradients(optimizer)
    is_complete = all(needs_no_state(optimizer, parameters[name]) for name in idle)
    if (info.strict and not is_complete) or info.fsdp_modules:
        result = _split_or_explain(split, saved, [] if info.fsdp_modules else idle)
    else:
        result = split({**saved, "state": {**entries, **{name: {} for name in idle}}} if idle else saved)
        for name in idle:
            result["state"].pop(name, None)
        _forget(optimizer, idle, parameters)
    _keep(optimizer, result, {name: entries[name] for name in listed if entries.get(name)}, info)
    return result


def _has_blanks(result: Any, name: str) -> bool:
    values = result["state"].get(name, {}).values()
    return any(isinstance(each, dict) and not each for each in values)


def split_flat(split: Split, optimizer: Any, saved: Any, info: Any) -> dict[str, Any]:
    parameters = parameters_by_name(optimizer, info)
    fields, listed = fields_by_owner(saved, "state.", parameters), listed_names(saved, parameters)
    was_fresh = not any(optimizer.state.get(parameter) for parameter in parameters.values())
    if fields and not info.fsdp_modules:
        step_despite_gradients(optimizer)
    idle = [name for name in listed if name not in fields and optimizer.state.get(parameters[name])]
    if not info.strict and not info.fsdp_modules:
        _forget(optimizer, idle, parameters)
    result = _split_or_explain(split, saved, idle if info.strict else [])
    if fields and info.strict:  # some releases put an empty dict in place of each lost tensor
        refuse_gaps(optimizer, {name: parameters[name] for name in idle if _has_blanks(result, name)})
    entries = {
        name: nest({key: saved[f"state.{name}.{key}"] for key in fields[name]})
        for name in listed
        if name in fields
    }
    if was_fresh and entries and info.strict:
        refuse_gaps(optimizer, {name: parameters[name] for name in listed if name not in entries})
    _keep(optimizer, result, entries, info)
    if was_fresh and entries:
        # Some optimizers make a group's counters in their first step.
        group_keys = fields_by_owner(saved, "param_groups.", parameters)
        for group in result["param_groups"]:
            for name in group["params"][:1]:
                group.update({key: saved[f"param_groups.{name}.{key}"] for key in group_keys[name]})
    return result
