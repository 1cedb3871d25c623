"""Check many files together, since one may set the flag that guards a use in another."""

from collections import Counter
from pathlib import Path

from compat._check import guards, sources
from compat._check.behaviour import Changes, written_for_in_project
from compat._check.index import Index
from compat._check.judge import Judge
from compat._check.reading import read_facts
from compat._check.report import Finding, Report
from compat._check.uses import FileFacts, Use
from compat._engine import versions


def check(paths: list[str], specifier: str = "", written_for: str | None = None) -> Report:
    files, index = sources.find_files(paths), Index.load()
    releases = _select(index.releases, specifier)
    written_for = (
        written_for_in_project(paths) if written_for is None else versions.parse_written_for(written_for)
    )
    changes = Changes(written_for, releases)
    judge, project = Judge(index, releases), _Project(changes.methods)
    unreadable = {str(file): errors for file in files if (errors := project.read(file))}
    if len(unreadable) == len(files) and not any(map(project.uses_in, files)):
        raise ValueError("; ".join(f"cannot read {path}: {errors[0]}" for path, errors in unreadable.items()))
    for file in files:
        # As a commit hook passes single files, whose flags are set elsewhere.
        if any(not use.guard.is_certain and judge.judge(use.demand).faults for use in project.uses_in(file)):
            project.read_neighbours(file)
    flags, added = guards.certain_flags(project.facts), project.added_names(judge)
    findings, counts = [], Counter[str]()
    for file in files:
        facts, own_flags = project.facts[file.resolve()], flags[file.resolve()]
        counts["unresolved"] += facts.unresolved
        for use in facts.uses:
            if use.is_silenced:
                counts["silenced"] += 1
            elif use.guard.is_certain or use.guard.names & own_flags or _may_be_anothers(use, judge):
                counts["guarded"] += 1
            else:
                judgement = judge.judge(use.demand)
                counts["checked" if judgement.is_resolved else "unresolved"] += 1
                findings += [
                    Finding(str(file), use.place, fault, on)
                    for fault, on in judgement.faults.items()
                    if fault.name not in added and not _is_assigned_before(use, fault.name, facts)
                ]
    findings.sort(key=lambda finding: (finding.path, finding.place))
    changed = [each for file in files for each in changes.found_in(str(file), project.facts[file.resolve()])]
    changed.sort(
        key=lambda each: (versions.minor_of(each.releases[0]), each.patch.name, each.path, each.place)
    )
    return Report(releases, len(files), findings, counts, unreadable, written_for, changed)


def _select(releases: list[str], specifier: str) -> list[str]:
    """Each release stands for its minor, so `2.9` and `==2.9` both select 2.9.1."""
    if specifier.strip().removeprefix("==")[:1].isdigit() and not {"*", ","} & set(specifier):
        specifier = "=={}.{}.*".format(*versions.minor_of(specifier.strip().removeprefix("==")))
    releases = sorted(releases, key=versions.minor_of)
    if selected := [release for release in releases if versions.torch_matches(specifier, release)]:
        return selected
    raise ValueError(f"no known release matches {specifier!r}; they are {', '.join(releases)}")


def _may_be_anothers(use: Use, judge: Judge) -> bool:
    return guards.asks_for_another_package(use.guard) and judge.no_release_has(use.demand.reference)


def _is_assigned_before(use: Use, name: str, facts: FileFacts) -> bool:
    return not use.demand.assigns and name in facts.added and facts.added[name] < use.place


class _Project:
    def __init__(self, methods: set[str]) -> None:
        self._methods = methods
        self.facts: dict[Path, FileFacts] = {}
        self._searched: set[Path] = set()

    def read(self, file: Path) -> list[str]:
        """Returns why the file, or some of its cells, cannot be read."""
        cells, errors = sources.read_cells(file)
        try:
            self.facts[file.resolve()] = read_facts(cells, self._methods)
        except RecursionError:
            self.facts[file.resolve()], errors = FileFacts(), ["its expressions are nested too deeply"]
        return errors

    def uses_in(self, file: Path) -> list[Use]:
        return self.facts[file.resolve()].uses

    def read_neighbours(self, file: Path) -> None:
        for root in sources.neighbours(file.resolve(), self.facts[file.resolve()].packages):
            if root not in self._searched:
                self._searched.add(root)
                for neighbour in sources.files_under(root):
                    if neighbour.resolve() not in self.facts:
                        self.read(neighbour)

    def added_names(self, judge: Judge) -> set[str]:
        """The project's own additions to torch, and its shims. To replace a name for a while is neither."""
        assignments = [use for facts in self.facts.values() for use in facts.uses if use.demand.assigns]
        return {
            str(use.demand.reference)
            for use in assignments
            if not judge.judge(use.demand).faults
            and (use.guard.is_certain or judge.no_release_has(use.demand.reference))
        }
