"""On which releases a demand breaks, and what can be done about it."""

import enum
import functools
from dataclasses import dataclass

from compat._check.homes import home_of
from compat._check.index import Index
from compat._check.patched import patched_releases
from compat._check.resolve import Missing, Torch
from compat._check.uses import Demand, Reference
from compat._check.verdicts import HOLDS, Break, verdict_on
from compat._engine import versions


class Remedy(str, enum.Enum):
    PATCH = "patch"
    MOVED = "moved"
    GONE = "gone"
    NEWER = "newer"
    NEVER = "never"


@dataclass(frozen=True)
class Fault:
    name: str
    problem: str
    remedy: Remedy
    # The patch, the other path, or the first release on which the code works.
    detail: str = ""


@dataclass(frozen=True)
class Judgement:
    # Each with its releases.
    faults: dict[Fault, list[str]]
    is_resolved: bool


class Judge:
    """All releases of the index are witnesses, and faults are given for those in `wanted`."""

    def __init__(self, index: Index, wanted: list[str]) -> None:
        self._releases = [Torch(index, release) for release in sorted(index.releases, key=versions.minor_of)]
        self._wanted = [torch for torch in self._releases if torch.release in wanted]
        self._patched = functools.cache(patched_releases)
        self._judged: dict[Demand, Judgement] = {}

    def judge(self, demand: Demand) -> Judgement:
        if demand not in self._judged:
            self._judged[demand] = self._judge(demand)
        return self._judged[demand]

    def no_release_has(self, reference: Reference) -> bool:
        return all(isinstance(torch.resolve(reference), Missing) for torch in self._releases)

    def _judge(self, demand: Demand) -> Judgement:
        verdicts = {torch: verdict_on(demand, torch, self._releases) for torch in self._releases}
        working = [torch for torch, verdict in verdicts.items() if verdict == HOLDS]
        faults: dict[Fault, list[str]] = {}
        is_resolved = any(verdict.is_resolved for verdict in verdicts.values())
        for torch in self._wanted:
            if not (broken := verdicts[torch].broken):
                continue
            # A chain that runs on past a function or a value cannot be followed, but it got further there.
            passing = working or [other for other, verdict in verdicts.items() if not verdict.broken]
            if broken.needs_contrast and not passing:
                is_resolved = False
                continue
            fault = Fault(
                str(broken.reference), broken.problem, *self._remedy(demand, broken, torch, passing)
            )
            faults.setdefault(fault, []).append(torch.release)
        return Judgement(faults, is_resolved)

    def _remedy(
        self, demand: Demand, broken: Break, torch: Torch, passing: list[Torch]
    ) -> tuple[Remedy, str]:
        for name, patched in self._patched(torch).items():
            if not verdict_on(demand, patched, self._releases).broken:
                return Remedy.PATCH, name
        if not passing:
            return Remedy.NEVER, ""
        earlier = [other for other in passing if self._releases.index(other) < self._releases.index(torch)]
        nearest = earlier[-1] if earlier else passing[0]
        if broken.is_missing and (home := _home(demand.reference, broken.reference, torch, nearest)):
            return Remedy.MOVED, home
        return (Remedy.GONE, "") if earlier else (Remedy.NEWER, nearest.release)


def _home(wanted: Reference, missing: Reference, lacking: Torch, having: Torch) -> str:
    """Of the longest part of `wanted` that has one: a module may be gone while its function is not."""
    while not (home := home_of(wanted, lacking, having)) and wanted.attributes and wanted != missing:
        wanted = wanted.parent()
    return home
