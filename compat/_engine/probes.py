"""Run probes in child processes, stock and patched, and judge each patch by them."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from compat._engine import registry, report, versions
from compat._engine.declaration import Patch
from compat._engine.errors import PatchError

Verdict = Literal["holds", "broken", "needless", "unpatched", "out of range", "missed", "cannot run"]


class Job(NamedTuple):
    patch: Patch
    apply: tuple[Patch, ...]


class Outcome(NamedTuple):
    result: Literal["right", "wrong", "cannot run"]
    detail: str
    traceback: str = ""


class Finding(NamedTuple):
    patch: Patch
    stock: Outcome
    patched: Outcome | None

    @property
    def verdict(self) -> Verdict:
        if self.patched and self.patched.result == "wrong":
            return "broken"
        if "cannot run" in (self.stock.result, self.patched and self.patched.result):
            return "cannot run"
        if not registry.is_in_range(self.patch, versions.installed_torch()):
            return "out of range" if self.stock.result == "right" else "missed"
        if self.stock.result == "right":
            return "needless"
        return "holds" if self.patched else "unpatched"

    def worded(self, wordings: dict[Verdict, str]) -> str:
        """A deliberate change of torch is no fault."""
        return _KEEPS if self.patch.change and self.verdict == "holds" else wordings.get(self.verdict, "")

    def __str__(self) -> str:
        lines = [f"{self.patch.name}: {self.worded(_VERDICTS)}", f"    stock:   {self.stock.detail}"]
        if self.patched:
            lines.append(f"    patched: {self.patched.detail}")
        if self.verdict == "unpatched":
            lines.append(
                f"    {self.patch.summary}. Affects torch {self.patch.range}. {self.patch.workaround}"
            )
        return "\n".join(lines)


_KEEPS = "holds: the new behaviour on stock torch, the old one when patched"
_VERDICTS: dict[Verdict, str] = {
    "holds": "holds: wrong on stock torch, right when patched",
    "broken": "BROKEN: wrong when patched",
    "needless": "needless: stock torch is already right",
    "unpatched": "this torch has the fault, and there is no safe patch",
    "out of range": "not selected: stock torch is right",
    "missed": "MISSED: not selected, yet stock torch is wrong",
    "cannot run": "the probe cannot run here",
}
_LABELS: dict[Verdict, str] = {
    "holds": "holds: wrong on stock torch, right when patched",
    "needless": "needless: stock torch is already right",
    "cannot run": "cannot run here",
    "out of range": "not selected, and stock torch is right",
}


def summary(findings: Sequence[Finding]) -> str:
    """Details of what needs the reader's attention, and then the names of the rest."""
    lines = [str(finding) for finding in findings if finding.verdict in ("broken", "missed")]
    lines += [
        report.fold(f"{f.patch.name} has no safe patch: {f.patch.summary}. {f.patch.workaround}")
        for f in findings
        if f.verdict == "unpatched"
    ]
    for label in (*_LABELS.values(), _KEEPS):
        if names := [finding.patch.name for finding in findings if finding.worded(_LABELS) == label]:
            lines.append(report.listing(label, names))
    return "\n".join(lines)


def _run(jobs: list[Job]) -> Iterator[Outcome]:
    try:
        request = pickle.dumps(jobs)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"a probed patch must be made of module-level functions: {error}") from None
    environment = {name: value for name, value in os.environ.items() if name != registry.DISABLE_VARIABLE}
    environment.update(
        PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)),
        OMP_NUM_THREADS="1",
        TORCHINDUCTOR_COMPILE_THREADS="1",
    )
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        environment["GLOO_SOCKET_IFNAME"] = loopback
    command = [sys.executable, "-m", "compat._engine.probe_runner"]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as runner,
    ):
        assert runner.stdin and runner.stdout
        runner.stdin.write(request)
        runner.stdin.close()
        for _ in jobs:
            if not (line := runner.stdout.readline()):
                errors.seek(0)
                raise PatchError(f"the process that runs the probes stopped:\n{errors.read()[-2000:]}")
            yield Outcome(**json.loads(line))


def examine(patches: Sequence[Patch]) -> Iterator[Finding]:
    """Yield a finding for each patch as soon as its probe has run."""
    patchable = [bool(p.edits) and registry.is_in_range(p, versions.installed_torch()) for p in patches]
    jobs = []
    for patch, has_patched_run in zip(patches, patchable, strict=True):
        needs = tuple(map(registry.lookup, patch.probe_needs))
        jobs += [Job(patch, needs)] + [Job(patch, (*needs, patch))] * has_patched_run
    outcomes = _run(jobs)
    for patch, has_patched_run in zip(patches, patchable, strict=True):
        yield Finding(patch, next(outcomes), next(outcomes) if has_patched_run else None)


def check_probe(patch: Patch | str) -> None:
    """Raise `PatchError` unless the probe bears out the patch's range on this torch.

    In range it must be wrong on stock torch and right when patched; out of range, right on stock torch.
    """
    (finding,) = examine([registry.lookup(patch) if isinstance(patch, str) else patch])
    in_range = registry.is_in_range(finding.patch, versions.installed_torch())
    if finding.verdict in ("broken", "needless", "missed") or (in_range and finding.verdict == "cannot run"):
        raise PatchError(f"{finding}\n{(finding.patched or finding.stock).traceback}".rstrip())
