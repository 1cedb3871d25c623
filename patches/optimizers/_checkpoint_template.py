"""Fit the optimizer state dicts that `dcp.load` is about to fill to the entries that the checkpoint has."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from compat._engine.outcomes import mattered
from compat.patches.optimizers._late_step import step_despite_gradients
from compat.patches.optimizers._lost_state import allow_updates, refuse_gaps, refuse_update
from compat.patches.optimizers._readings import (
    Reading,
    any_readings,
    fields_by_owner,
    is_nested,
    listed_names,
    names_with_state,
    readings_of,
)
from compat.patches.optimizers._saved_entries import blank_like, nest
from compat.patches.optimizers._starting_state import innermost


@dataclass
class _Load:
    # The caller's own outermost dict, of which the planner gets a copy.
    state_dict: Any
    when_loaded: list[Callable[[], None]] = field(default_factory=list)


_current: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("compat_dcp_load", default=None)


@contextlib.contextmanager
def loading(state_dict: Any) -> Iterator[None]:
    load = _Load(state_dict)
    token = _current.set(load)
    try:
        yield
    finally:
        _current.reset(token)
    for action in load.when_loaded:
        action()


def _dicts(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Each dict within `value`, and how the checkpoint's keys for it begin."""
    if isinstance(value, MutableMapping):
        yield prefix, value
    if isinstance(value, Mapping | list):
        for key, member in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            if isinstance(member, Mapping | list):
                yield from _dicts(member, f"{prefix}{key}.")


@dataclass
class _Template:
    """One optimizer's part of a state dict that is to be loaded into."""

    state_dict: Any
    prefix: str
    metadata: Any
    optimizer: Any
    reading: Reading
    load: _Load | None

    def _flat_dicts(self) -> list[Any]:
        is_copy = not self.prefix and self.load is not None
        return [self.state_dict, self.load.state_dict] if is_copy and self.load else [self.state_dict]

    def _drop(self, names: set[str]) -> None:
        if is_nested(self.state_dict):
            for name in names:
                del self.state_dict["state"][name]
            return
        for name, fields in fields_by_owner(list(self.state_dict), "state.", self.reading.parameters).items():
            for holder in self._flat_dicts() if name in names else ():
                for key in fields:
                    holder.pop(f"state.{name}.{key}", None)

    def _put(self, key: str, value: Any, path: tuple[Any, ...]) -> None:
        """`path` leads to the value in the nested layout, unless the checkpoint knows better."""
        if is_nested(self.state_dict):
            saved_path = (self.metadata.planner_data or {}).get(self.prefix + key, path)
            tails = (saved_path[start:] for start in range(len(saved_path)))
            set_element(
                self.state_dict, next((t for t in tails if ".".join(map(str, t)) == key), path), value
            )
            return
        self.state_dict[key] = value
        if (load := self.load) and not self.prefix:
            load.when_loaded.append(lambda: load.state_dict.update({key: self.state_dict[key]}))

    def _blank(self, key: str, parameter: Any) -> Any:
        """What to load one value into. For one that is no tensor, anything will do."""
        saved = self.metadata.state_dict_metadata[self.prefix + key]
        if not hasattr(saved, "size"):
            return None
        outline = torch.empty(saved.size, dtype=saved.properties.dtype, device="meta")
        if self.reading.is_full or parameter is None:
            return torch.zeros_like(outline, device="cpu")
        if not saved.size and (parameter.ndim or key.endswith(".step")):
            groups = getattr(self.optimizer, "param_groups", ())
            is_on_device = any(group.get("capturable") or group.get("fused") for group in groups)
            return torch.zeros_like(outline, device=parameter.device if is_on_device else "cpu")
        blank = blank_like(outline, parameter)
        return blank.to("cpu") if self.reading.is_offloaded else blank

    def _own_entry_fits(self, name: str, fields: list[str]) -> bool:
        """If so it is the better one: the checkpoint records no sharding, subclass or type of key."""
        own, _ = flatten_state_dict(self.optimizer.state.get(self.reading.parameters[name], {}))
        saved = {key: self.metadata.state_dict_metadata[f"{self.prefix}state.{name}.{key}"] for key in fields}
        return own.keys() == saved.keys() and all(
            (own[key].shape if isinstance(own[key], torch.Tensor) else None)
            == getattr(saved[key], "size", None)
            for key in fields
        )

    def _add(self, name: str, fields: list[str]) -> bool:
        parameter = self.reading.parameters[name]
        if is_nested(self.state_dict) and self._shares_entries() and self._own_entry_fits(name, fields):
            self.state_dict["state"][name] = self.optimizer.state[parameter]
            return True
        try:
            blanks = {key: self._blank(f"state.{name}.{key}", parameter) for key in fields}
        except LookupError:
            return False
        for key, blank in blanks.items():
            self._put(f"state.{name}.{key}", blank, ("state", name, key))
        return True

    def _add_group_keys(self) -> None:
        """Some optimizers make a group's counters in their first step."""
        if is_nested(self.state_dict):
            groups = {str(index): group for index, group in enumerate(self.state_dict["param_groups"])}
        else:
            groups = dict(fields_by_owner(self.state_dict, "param_groups.", self.reading.parameters))
        saved = fields_by_owner(self.metadata.state_dict_metadata, f"{self.prefix}param_groups.", groups)
        for owner, keys in saved.items():
            present = {str(key).partition(".")[0] for key in groups[owner]}
            for key in [key for key in keys if key.partition(".")[0] not in present]:
                path = ("param_groups", int(owner) if owner.isdigit() else owner, key)
                self._put(
                    f"param_groups.{owner}.{key}", self._blank(f"param_groups.{owner}.{key}", None), path
                )

    def _hand_over(self, names: set[str]) -> None:
        """The other entries are the optimizer's own tensors, so a job may load without setting them."""
        if is_nested(self.state_dict):
            entries = self.state_dict["state"]
        else:
            entries = {
                name: nest({key: self.state_dict[f"state.{name}.{key}"] for key in fields})
                for name, fields in fields_by_owner(self.state_dict, "state.", names).items()
            }
        for name in names:
            self.optimizer.state[self.reading.parameters[name]] = entries[name]

    def _shares_entries(self) -> bool:
        reading = self.reading
        if self.optimizer is None or reading.is_full or reading.is_offloaded or reading.is_fsdp1:
            return False
        return type(innermost(self.optimizer)).state_dict is torch.optim.Optimizer.state_dict

    def _is_as_saved(self, name: str, fields: list[str]) -> bool:
        if is_nested(self.state_dict):
            return set(self.state_dict["state"][name]) == set(fields)
        return all(f"state.{name}.{key}" in self.state_dict for key in fields)

    def fit(self, planner: Any) -> None:
        reading = self.reading
        names = set(listed_names(self.state_dict, reading.parameters))
        present = names_with_state(self.state_dict, names)
        saved = fields_by_owner(self.metadata.state_dict_metadata, f"{self.prefix}state.", reading.parameters)
        # A planner of the job's own may know the saved state by other names.
        plans_by_name = type(planner).create_local_plan is DefaultLoadPlanner.create_local_plan
        is_strict = reading.is_strict and not planner.allow_partial_load
        optional = reading.started if reading.is_strict or not plans_by_name else names
        missing = set() if planner.allow_partial_load else (present & optional) - saved.keys()
        # An entry that the job itself took out stays out.
        wanted = (names & reading.left_out & saved.keys()) - (reading.started - present)
        to_add = {name for name in wanted if name not in present or not self._is_as_saved(name, saved[name])}
        is_fresh = bool(wanted) and names <= reading.left_out
        if is_fresh and self.optimizer is not None and not reading.is_fsdp1:
            step_despite_gradients(self.optimizer)
        if is_fresh and is_strict:
            refuse_gaps(
                self.optimizer, {name: reading.parameters[name] for name in sorted(names - saved.keys())}
            )
        self._drop(missing | (to_add & present))

        if self.optimizer is not None:
            allow_updates(self.optimizer)
        for name in sorted(to_add):
            if reading.is_fsdp1 or not self._add(name, saved[name]):
                wanted.remove(name)
                if reading.is_strict:
                    refuse_update(self.optimizer, name, reading.parameters[name])
        if not wanted:
            return
        mattered("dcp_resume", f"the resume would have dropped the optimizer state of {min(wanted)}")
        if not present:
            self._add_group_keys()
        if self.load and self._shares_entries():
            self.load.when_loaded.append(lambda: self._hand_over(wanted))


def fit_to_checkpoint(state_dict: Any, metadata: Any, planner: Any) -> None:
    for prefix, template in _dicts(state_dict, "") if any_readings() else ():
        for optimizer, reading in readings_of(template):
            _Template(template, prefix, metadata, optimizer, reading, _current.get()).fit(planner)
