"""Read an optimizer's state dict with its starting values, and remember what torch left out of it."""

import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from compat._engine.outcomes import mattered
from compat.patches.optimizers._starting_state import parameters_of, starting_entries


@dataclass(frozen=True)
class Reading:
    parameters: dict[str, Any]
    # The names for which stock torch gives no entry, and those of them for which we gave starting values.
    left_out: set[str]
    started: set[str]
    # Objects of the state dict by which we know it again, as two models may have the same names.
    marks: list[Any]
    is_strict: bool
    is_full: bool
    is_offloaded: bool
    is_fsdp1: bool


# The latest reading of each optimizer, the latest last.
_readings: "weakref.WeakKeyDictionary[Any, Reading]" = weakref.WeakKeyDictionary()


def fields_by_owner(keys: Iterable[Any], prefix: str, names: Container[str]) -> dict[str, list[str]]:
    """For keys of the form `<prefix><name>.<field>`, each name's fields. Both may hold dots."""
    fields: dict[str, list[str]] = {}
    for key in keys:
        if isinstance(key, str) and key.startswith(prefix):
            owner = rest = key.removeprefix(prefix)
            while owner and owner not in names:
                owner = owner.rpartition(".")[0]
            if owner:
                fields.setdefault(owner, []).append(rest[len(owner) + 1 :])
    return fields


def parameters_by_name(optimizer: Any, info: Any) -> dict[str, Any]:
    return {name: p for p in parameters_of(optimizer) for name in info.fqn_param_mapping.get(p, ())}


def is_nested(state_dict: Mapping[Any, Any]) -> bool:
    return isinstance(state_dict.get("state"), dict) and isinstance(state_dict.get("param_groups"), list)


def listed_names(state_dict: Mapping[Any, Any], names: Container[str]) -> list[str]:
    """Those of the names that are in one of the state dict's groups."""
    if not is_nested(state_dict):
        return list(fields_by_owner(state_dict, "param_groups.", names))
    groups = [group for group in state_dict["param_groups"] if isinstance(group, Mapping)]
    return [name for group in groups for name in group.get("params", ()) if name in names]


def names_with_state(state_dict: Mapping[Any, Any], names: Container[str]) -> set[str]:
    if is_nested(state_dict):
        return {name for name, entry in state_dict["state"].items() if name in names and len(entry)}
    return set(fields_by_owner(state_dict, "state.", names))


def _marks(state_dict: Mapping[Any, Any]) -> list[Any]:
    if is_nested(state_dict):
        return list(state_dict["param_groups"])
    return [key for key in state_dict if isinstance(key, str) and key.startswith("param_groups.")]


def read_complete_state(read: Callable[[], Any], optimizers: Iterable[Any], info: Any) -> Any:
    # Under FSDP1 a rank has no state for the parameters of which it holds no part.
    with starting_entries(o for o in optimizers if not (info.fsdp_modules and o.state)) as started:
        state_dict = read()
    if started:
        mattered("dcp_resume", "a parameter had no optimizer state, so a resume would have lost or missed it")
    for optimizer in optimizers:
        parameters = parameters_by_name(optimizer, info)
        started_names = {name for name, parameter in parameters.items() if parameter in started}
        _readings.pop(optimizer, None)
        _readings[optimizer] = Reading(
            parameters,
            left_out=started_names | (parameters.keys() - names_with_state(state_dict, parameters)),
            started=started_names,
            marks=_marks(state_dict)[:1],
            is_strict=info.strict,
            is_full=info.full_state_dict,
            is_offloaded=info.cpu_offload,
            is_fsdp1=bool(info.fsdp_modules),
        )
    return state_dict


def any_readings() -> bool:
    return bool(_readings)


def readings_of(state_dict: Mapping[Any, Any]) -> list[tuple[Any, Reading]]:
    """The optimizers from which this was read. For a copy, the latest with its names, and no optimizer."""
    marks = set(map(id, _marks(state_dict)))
    latest_first = list(_readings.items())[::-1] if marks else []
    if known := [item for item in latest_first if marks.intersection(map(id, item[1].marks))]:
        return known
    alike: list[tuple[Any, Reading]] = []
    taken: set[str] = set()
    for _, reading in latest_first:
        names = listed_names(state_dict, reading.parameters)
        if names and taken.isdisjoint(names):
            alike.append((None, reading))
            taken.update(names)
    return alike
