"""Fit the optimizer state dicts that `dcp.load` is about to fill to the entries that the checkpoint has."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from compat.patches.optimizers._fresh_optimizer import innermost, is_torchs_own
from compat.patches.optimizers._saved_entries import fields_by_owner, parameters_by_name, report_lost_state


@dataclass(frozen=True)
class _Owner:
    parameters: dict[str, Any]
    # Whether its state is tensors in the layout of their parameters, which we can make from their sizes.
    has_plain_state: bool


# A state dict holds only names. These are the optimizers whose state dicts were taken, the latest last.
_owners: "weakref.WeakKeyDictionary[Any, _Owner]" = weakref.WeakKeyDictionary()


def remember_parameters(optimizers: Iterable[Any], info: Any) -> None:
    for optimizer in optimizers:
        is_plain = is_torchs_own(innermost(optimizer)) and not (info.full_state_dict or info.cpu_offload)
        _owners.pop(optimizer, None)
        _owners[optimizer] = _Owner(parameters_by_name(optimizer, info), is_plain)


def _dicts(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Each dict within `value`, and how the checkpoint's keys for it begin."""
    if isinstance(value, MutableMapping):
        yield prefix, value
    if isinstance(value, Mapping | list):
        for key, member in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            yield from _dicts(member, f"{prefix}{key}.")


def _blank_entry(name: str, saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """Tensors to load one parameter's state into, given the checkpoint's metadata for each field."""
    for owner in reversed(list(_owners.values())):
        parameter = owner.parameters.get(name)
        if parameter is None or not owner.has_plain_state:
            continue
        entry = {}
        for field, metadata in saved.items():
            size = getattr(metadata, "size", None)
            if size == parameter.shape and (parameter.ndim or field != "step"):
                entry[field] = torch.zeros_like(parameter, dtype=metadata.properties.dtype)
            elif size is not None and (not size or not hasattr(parameter, "placements")):
                entry[field] = torch.zeros(size, dtype=metadata.properties.dtype, device="cpu")
        if len(entry) == len(saved):
            return entry
    return None


def _fit(template: Any, prefix: str, checkpoint: Mapping[str, Any], known: set[str], may_drop: bool) -> None:
    is_nested = isinstance(template.get("state"), dict) and isinstance(template.get("param_groups"), list)
    keys = [key for key in template if isinstance(key, str)]
    if is_nested:
        groups = [group for group in template["param_groups"] if isinstance(group, Mapping)]
        names = known & {
            name for group in groups for name in group.get("params", ()) if isinstance(name, str)
        }
        present = {name for name in names if template["state"].get(name)}
    else:
        names = known & fields_by_owner(keys, "param_groups.", known).keys()
        present = names & fields_by_owner(keys, "state.", known).keys()
    if not names or not any(key.startswith(f"{prefix}param_groups.") for key in checkpoint):
        return
    saved = fields_by_owner(checkpoint, f"{prefix}state.", names)
    can_change = is_nested or bool(prefix)  # `dcp.load` hands us a copy of the outermost dict
    # State under a name that we do not know may be a renamed parameter's, and then torch's error is right.
    if may_drop and can_change and None not in saved:
        for name in present - saved.keys():
            if is_nested:
                del template["state"][name]
            else:
                for key in [key for key in keys if key.startswith(f"state.{name}.")]:
                    del template[key]
    for name in sorted((names & saved.keys()) - present):
        entry = _blank_entry(
            name, {field: checkpoint[f"{prefix}state.{name}.{field}"] for field in saved[name]}
        )
        if entry is None or not can_change:
            report_lost_state(name)
        elif is_nested:
            template["state"][name] = entry
        else:
            template.update({f"state.{name}.{field}": value for field, value in entry.items()})


def fit_to_checkpoint(state_dict: Any, checkpoint: Mapping[str, Any], *, may_drop: bool) -> None:
    known = {name for owner in list(_owners.values()) for name in owner.parameters}
    for prefix, template in _dicts(state_dict, "") if known else ():
        _fit(template, prefix, checkpoint, known, may_drop)
