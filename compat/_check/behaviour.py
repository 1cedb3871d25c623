"""Find the calls whose behaviour torch has changed since the release that some code was written for."""

import fnmatch
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compat._check.uses import FileFacts, Place, Use
from compat._engine import registry, versions
from compat._engine.declaration import Call, Patch

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = "torch-compat"


def written_for_in_project(paths: list[str]) -> str | None:
    """From the nearest pyproject.toml with our table, in or above the folder that holds all the paths."""
    common = Path(os.path.commonpath([Path(path).resolve() for path in paths]))
    for file in (folder / "pyproject.toml" for folder in (common, *common.parents)):
        if not file.is_file() or _TABLE.encode() not in file.read_bytes():
            continue
        try:
            table = tomllib.loads(file.read_text("utf-8-sig")).get("tool", {}).get(_TABLE)
            if table is None:
                continue
            settings = {key.replace("_", "-"): value for key, value in dict(table).items()}
            if unknown := sorted(settings.keys() - {"written-for"}):
                raise ValueError(f"[tool.{_TABLE}] has no setting {unknown[0]}; it takes written-for")
            return versions.parse_written_for(settings["written-for"]) if settings else None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file}: {error}") from None
    return None


@dataclass(frozen=True)
class ChangedCall:
    path: str
    place: Place
    name: str
    patch: Patch
    # Those of the checked releases that have the new behaviour.
    releases: list[str]


class Changes:
    def __init__(self, written_for: str | None, releases: list[str]) -> None:
        self._calls = [
            (re.compile("|".join(map(fnmatch.translate, call.names))), call, patch, changed_on)
            for patch in registry.patches.values()
            if patch.change and registry.is_for(patch, written_for)
            if (changed_on := [each for each in releases if registry.is_in_range(patch, each)])
            for call in patch.change.calls
        ]
        self.methods = {
            name[1:] for _, call, *_ in self._calls for name in call.names if name.startswith(".")
        }

    def found_in(self, path: str, facts: FileFacts) -> Iterator[ChangedCall]:
        """A guard protects from a name that is missing, but not from another result."""
        for use in (*facts.uses, *facts.methods) if self._calls else ():
            name = str(use.demand.reference)
            for pattern, call, patch, releases in self._calls:
                if not use.is_silenced and pattern.match(name) and _is_affected(use, call, facts):
                    yield ChangedCall(path, use.place, name, patch, releases)


def _is_affected(use: Use, call: Call, facts: FileFacts) -> bool:
    if call.beside and facts.packages.isdisjoint(call.beside):
        return False
    if (arguments := use.demand.call) is None:
        return bool(call.beside) if use.demand.assigns else call.as_value and not _is_called(use, facts)
    if call.unless in arguments.keywords and arguments.literals.get(call.unless, True) is not None:
        return False
    if call.position is not None and call.position < arguments.positional:
        return False
    if call.only_with in arguments.keywords:
        return bool(arguments.literals.get(call.only_with, True))
    return not call.only_with or not arguments.are_all


def _is_called(use: Use, facts: FileFacts) -> bool:
    return any(each.demand.call and each.demand.reference == use.demand.reference for each in facts.uses)
