"""What `check` found, as text and as JSON."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from compat._check.judge import Fault, Remedy
from compat._check.uses import Place
from compat._engine import versions

_ADVICE = {
    Remedy.PATCH: "the patch {} mends it",
    Remedy.MOVED: "there it is {}",
    Remedy.GONE: "it is gone",
    Remedy.NEWER: "it needs torch {}",
    Remedy.NEVER: "no known release takes it",
}
_COUNTS = ("checked", "guarded", "unresolved", "silenced")


def _minor(release: str) -> str:
    return "{}.{}".format(*versions.minor_of(release))


def _spans(releases: list[str]) -> str:
    """Such as `2.6-2.9, 2.12`."""
    minors = map(versions.minor_of, releases)
    runs = itertools.groupby(enumerate(minors), key=lambda item: (item[1][0], item[1][1] - item[0]))
    names = [[f"{major}.{minor}" for _, (major, minor) in run] for _, run in runs]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in names) or "none"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Finding:
    path: str
    place: Place
    fault: Fault
    releases: list[str]

    @property
    def is_mended(self) -> bool:
        return self.fault.remedy is Remedy.PATCH

    @property
    def _detail(self) -> str:
        return _minor(self.fault.detail) if self.fault.remedy is Remedy.NEWER else self.fault.detail

    def __str__(self) -> str:
        place, fault = self.place, self.fault
        cell = f"cell {place.cell}: " if place.cell else ""
        return (
            f"{self.path}:{place.line}:{place.column}: {cell}{fault.name} {fault.problem} "
            f"on {_spans(self.releases)}; {_ADVICE[fault.remedy].format(self._detail)}"
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "cell": self.place.cell or None,
            "line": self.place.line,
            "column": self.place.column,
            "name": self.fault.name,
            "problem": self.fault.problem,
            "releases": list(map(_minor, self.releases)),
            "remedy": self.fault.remedy.value,
            "detail": self._detail or None,
        }


@dataclass(frozen=True)
class Report:
    releases: list[str]
    files: int
    findings: list[Finding]
    # Of the uses of torch, by what became of them.
    counts: Counter[str]
    unreadable: dict[str, list[str]]

    def working(self, *, patched: bool) -> list[str]:
        left = [finding for finding in self.findings if not (patched and finding.is_mended)]
        broken = {release for finding in left for release in finding.releases}
        return [release for release in self.releases if release not in broken]

    def __str__(self) -> str:
        lines = [str(finding) for finding in self.findings]
        lines += [
            f"{path}: not checked: {error}" for path, errors in self.unreadable.items() for error in errors
        ]
        unread = f" {_count(len(self.unreadable), 'file')} could not be read in full." * bool(self.unreadable)
        mended = sum(finding.is_mended for finding in self.findings)
        lines += [
            f"Checked {_count(self.counts['checked'], 'use')} of torch in {_count(self.files, 'file')} "
            f"against {_spans(self.releases)}: {_count(len(self.findings), 'finding')}, "
            f"{mended} mended by a patch.",
            f"Passed over: {', '.join(f'{self.counts[kind]} {kind}' for kind in _COUNTS[1:])}.{unread}",
            f"Works as is on: {_spans(self.working(patched=False))}",
            f"Works with apply_all() on: {_spans(self.working(patched=True))}",
        ]
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        return {
            "releases": list(map(_minor, self.releases)),
            "works_as_is": list(map(_minor, self.working(patched=False))),
            "works_patched": list(map(_minor, self.working(patched=True))),
            "files": self.files,
            "uses": {kind: self.counts[kind] for kind in _COUNTS},
            "findings": [finding.as_dict() for finding in self.findings],
            "unreadable": self.unreadable,
        }
