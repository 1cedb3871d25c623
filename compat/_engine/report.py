"""The status of each patch, as data, as a summary and as a table."""

import enum
import platform
import textwrap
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
    # What the patch first changed in this process, where it can tell.
    mattered: str = ""
    # For a patch that keeps an old behaviour, the release that changed it.
    changed_in: str = ""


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


def fold(text: str) -> str:
    return textwrap.fill(text, 80, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def listing(label: str, names: list[str]) -> str:
    return fold(f"{label} ({len(names)}): {', '.join(names)}")


class Report(Mapping[str, PatchStatus]):
    """A snapshot of every patch, by name. It prints as a summary of what concerns this torch."""

    def __init__(
        self, torch_version: str, entries: Iterable[PatchStatus], written_for: str | None = None
    ) -> None:
        self.torch_version, self.written_for = torch_version, written_for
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
        return {**environment(self.torch_version), "written_for": self.written_for, "patches": patches}

    def table(self) -> str:
        """One line for each patch."""
        rows = [("patch", "state", "reason")] + [(e.name, str(e.state), e.reason) for e in self.values()]
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:<{width}}  {state:<9}  {reason}".rstrip() for name, state, reason in rows]
        return "\n".join([heading(self.torch_version), *self._outcomes(), *lines])

    def _outcomes(self) -> list[str]:
        return [fold(f"{e.name} mattered in this job: {e.mattered}") for e in self.values() if e.mattered]

    def __repr__(self) -> str:
        names: dict[str, list[str]] = {}
        troubles, for_other_releases = [], 0
        for entry in self.values():
            if not versions.is_in_range(entry.range, self.torch_version):
                for_other_releases += 1
            elif entry.state in (State.FAILED, State.DISPLACED):
                troubles.append(fold(f"{entry.name} {entry.state}: {entry.reason}"))
            elif entry.state is State.SKIPPED and entry.changed_in:
                names.setdefault("torch's new behaviour, which written_for can undo", []).append(entry.name)
            elif entry.state in (State.APPLIED, State.PENDING) and entry.changed_in:
                names.setdefault("old behaviour that is kept", []).append(entry.name)
            elif entry.state is State.SKIPPED:
                troubles.append(fold(f"{entry.name} has no safe patch: {entry.summary}"))
            else:
                label = f"disabled {entry.reason}" if entry.state is State.DISABLED else str(entry.state)
                names.setdefault(label, []).append(entry.name)
        groups = [listing(label, members) for label, members in sorted(names.items())]
        rest = f"Not for this torch: {for_other_releases}. For details: status --all, or status().table()"
        return "\n".join([heading(self.torch_version), *self._outcomes(), *troubles, *groups, rest])
