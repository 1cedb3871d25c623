"""Give an optimizer exactly the entries that a loaded state dict has, for frozen parameters too."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from compat._engine.outcomes import mattered, unmended

# Torch's own way to take one optimizer's part from a state dict.
Split = Callable[[Any], dict[str, Any]]


def fields_by_owner(keys: Iterable[str], prefix: str, names: Container[str]) -> dict[str | None, list[str]]:
    """For keys of the form `<prefix><name>.<field>`, each name's fields. Both may hold dots.

    Those of an unknown name are under `None`.
    """
    fields: dict[str | None, list[str]] = {}
    for key in keys:
        if key.startswith(prefix):
            owner = rest = key.removeprefix(prefix)
            while owner and owner not in names:
                owner = owner.rpartition(".")[0]
            fields.setdefault(owner or None, []).append(rest[len(owner) + 1 :])
    return fields


def parameters_by_name(optimizer: Any, info: Any) -> dict[str, Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {name: p for p in parameters for name in info.fqn_param_mapping.get(p, ())}


def report_lost_state(name: str) -> None:
    unmended(
        "dcp_resume",
        f"the checkpoint has optimizer state for {name}, which is not loaded. To keep it, load into a new "
        "optimizer while that parameter is trainable",
    )


def _forget(optimizer: Any, names: Iterable[str], parameters: Mapping[str, Any]) -> None:
    """Torch fills the gaps of a full state dict with what the optimizer has now."""
    for name in names:
        optimizer.state.pop(parameters[name], None)
        mattered("dcp_resume", f"the resume would have raised, as {name} has no saved optimizer state")


def _make_room(optimizer: Any, parameter: Any, entry: Mapping[str, Any]) -> bool:
    """Torch shards a full state dict by the optimizer's own entries. Returns whether we could make one."""
    large = [field for field, value in entry.items() if isinstance(value, torch.Tensor) and value.ndim]
    if any(entry[field].shape != parameter.shape for field in large):
        return False
    blanks = {field: torch.zeros_like(parameter, dtype=entry[field].dtype) for field in large}
    optimizer.state[parameter] = {**entry, **blanks}
    return True


def _keep_frozen(optimizer: Any, result: Any, entries: Mapping[str, Any], info: Any) -> None:
    parameters = parameters_by_name(optimizer, info)
    for name, entry in entries.items():
        # In a broadcast, the other ranks would not learn of it.
        can_keep = not info.broadcast_from_rank0 and not any("." in str(field) for field in entry)
        if can_keep and (not info.full_state_dict or _make_room(optimizer, parameters[name], entry)):
            result["state"][name] = entry
            mattered("dcp_resume", f"the resume would have dropped the optimizer state of {name}")
        else:
            report_lost_state(name)


def split_nested(split: Split, optimizer: Any, saved: Any, info: Any) -> dict[str, Any]:
    entries = saved["state"]
    if info.fsdp_modules or not any(isinstance(name, str) for name in entries):
        return split(saved)
    parameters = parameters_by_name(optimizer, info)
    # A name that the checkpoint's groups lack is another model's, and torch reports it.
    listed = [name for group in saved["param_groups"] for name in group["params"] if name in parameters]
    idle = [name for name in listed if parameters[name].requires_grad and name not in entries]
    if info.broadcast_from_rank0:  # the other ranks would not learn of them
        idle = []
    result = split({**saved, "state": {**entries, **{name: {} for name in idle}}})
    for name in idle:
        result["state"].pop(name, None)
    _forget(optimizer, idle, parameters)
    dropped = {name: entries[name] for name in listed if entries.get(name) and name not in result["state"]}
    _keep_frozen(optimizer, result, dropped, info)
    return result


def split_flat(split: Split, optimizer: Any, saved: Any, info: Any) -> dict[str, Any]:
    if info.fsdp_modules:
        return split(saved)
    parameters = parameters_by_name(optimizer, info)
    fields = fields_by_owner(saved, "state.", parameters)
    listed = [name for name in fields_by_owner(saved, "param_groups.", parameters) if name]
    if not info.broadcast_from_rank0:
        idle = [name for name in listed if name not in fields and optimizer.state.get(parameters[name])]
        _forget(optimizer, idle, parameters)
    result = split(saved)
    dropped = {
        name: {field: saved[f"state.{name}.{field}"] for field in fields[name]}
        for name in listed
        if name in fields and not result["state"].get(name)
    }
    _keep_frozen(optimizer, result, dropped, info)
    return result
