"""What `check` found, as text and as JSON."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compat._check.behaviour import ChangedCall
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
_CALLS_OF_A_CHANGE = 20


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


def _where(path: str, place: Place) -> str:
    cell = f"cell {place.cell}: " if place.cell else ""
    return f"{path}:{place.line}:{place.column}: {cell}"


def _place_as_dict(path: str, place: Place) -> dict[str, Any]:
    return {"path": path, "cell": place.cell or None, "line": place.line, "column": place.column}


def _changed_in(call: ChangedCall) -> str:
    assert call.patch.change
    return call.patch.change.release


def _lines_of_one_change(calls: list[ChangedCall], limit: int | None) -> list[str]:
    patch, release = calls[0].patch, _changed_in(calls[0])
    lines = [f"From {release}: {patch.summary} ({_count(len(calls), 'call')})"]
    for call in calls[:limit]:
        where = _where(call.path, call.place)
        lines.append(f"{where}{call.name} changed in {release}; the patch {patch.name} keeps it")
    if rest := len(calls) - len(calls[:limit]):
        lines.append(f"... and {rest} more, which --all lists")
    return lines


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
        fault = self.fault
        return (
            f"{_where(self.path, self.place)}{fault.name} {fault.problem} "
            f"on {_spans(self.releases)}; {_ADVICE[fault.remedy].format(self._detail)}"
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            **_place_as_dict(self.path, self.place),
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
    written_for: str | None
    changes: list[ChangedCall]

    def working(self, *, patched: bool) -> list[str]:
        """None is known to work if a file could not be read."""
        left: Sequence[Finding | ChangedCall] = (
            [each for each in self.findings if not each.is_mended]
            if patched
            else [*self.findings, *self.changes]
        )
        broken = {release for finding in left for release in finding.releases}
        return [release for release in self.releases if release not in broken and not self.unreadable]

    def text(self, lists_all: bool = False) -> str:
        lines = [str(finding) for finding in self.findings]
        for _, calls in itertools.groupby(self.changes, key=lambda call: call.patch.name):
            lines += _lines_of_one_change(list(calls), None if lists_all else _CALLS_OF_A_CHANGE)
        lines += [
            f"{path}: not checked: {error}" for path, errors in self.unreadable.items() for error in errors
        ]
        mended = sum(finding.is_mended for finding in self.findings)
        lines += [
            f"Checked {_count(self.counts['checked'], 'use')} of torch in {_count(self.files, 'file')} "
            f"against {_spans(self.releases)}: {_count(len(self.findings), 'finding')}, "
            f"{mended} mended by a patch.",
            f"Passed over: {', '.join(f'{self.counts[kind]} {kind}' for kind in _COUNTS[1:])}.",
            self._behaviour(),
        ]
        return "\n".join(lines + self._conclusion())

    __str__ = text

    def _behaviour(self) -> str:
        if self.written_for is None:
            return "Behaviour was not checked: --written-for RELEASE finds calls that changed since."
        return (
            f"Behaviour since {self.written_for}: {_count(len(self.changes), 'finding')}. "
            "For changes that no patch keeps, see docs/behaviour-changes.md."
        )

    def _conclusion(self) -> list[str]:
        if self.unreadable:
            return [f"No verdict: {_count(len(self.unreadable), 'file')} could not be read in full."]
        argument = f'written_for="{self.written_for}"' if self.written_for else ""
        return [
            f"Works as is on: {_spans(self.working(patched=False))}",
            f"Works with apply_all({argument}) on: {_spans(self.working(patched=True))}",
        ]

    def as_dict(self) -> dict[str, Any]:
        return {
            "releases": list(map(_minor, self.releases)),
            "works_as_is": list(map(_minor, self.working(patched=False))),
            "works_patched": list(map(_minor, self.working(patched=True))),
            "files": self.files,
            "uses": {kind: self.counts[kind] for kind in _COUNTS},
            "findings": [finding.as_dict() for finding in self.findings],
            "unreadable": self.unreadable,
            "written_for": self.written_for,
            "changes": [
                {
                    **_place_as_dict(call.path, call.place),
                    "name": call.name,
                    "changed_in": _changed_in(call),
                    "patch": call.patch.name,
                }
                for call in self.changes
            ],
        }
