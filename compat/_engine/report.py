"""The status of each patch, as data and as a table."""

import enum
import platform
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from compat._engine import versions


class State(str, enum.Enum):
    AVAILABLE = "available"
    PENDING = "pending"
    APPLIED = "applied"
    SKIPPED = "skipped"
    DISABLED = "disabled"
    FAILED = "failed"
    DISPLACED = "displaced"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    reason: str
    summary: str
    range: str
    upstream: str
    options: dict[str, Any]


def environment(torch_version: str) -> dict[str, Any]:
    """What a bug report needs."""
    import torch

    return {
        "compat": versions.__version__,
        "torch": torch_version,
        "installed_torch": versions.installed_torch(),
        "tested": versions.is_tested(torch_version),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def heading(torch_version: str) -> str:
    title = f"torch-compat-shim {versions.__version__} on torch {torch_version}"
    return f"{title}\n{versions.caveat(torch_version)}".rstrip()


class Report(Mapping[str, PatchStatus]):
    """A snapshot of every patch, by name. It prints as a table."""

    def __init__(self, torch_version: str, entries: Iterable[PatchStatus]) -> None:
        self.torch_version = torch_version
        self._entries = {entry.name: entry for entry in entries}

    def __getitem__(self, name: str) -> PatchStatus:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def as_dict(self) -> dict[str, Any]:
        """What `status --json` prints."""
        patches = {name: {**asdict(entry), "state": str(entry.state)} for name, entry in self.items()}
        return {**environment(self.torch_version), "patches": patches}

    def __repr__(self) -> str:
        rows = [("patch", "state", "reason")] + [(e.name, str(e.state), e.reason) for e in self.values()]
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:<{width}}  {state:<9}  {reason}".rstrip() for name, state, reason in rows]
        return "\n".join([heading(self.torch_version), *lines])
