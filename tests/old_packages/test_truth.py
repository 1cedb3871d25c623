"""`check`, which reads an index, against the torch that is installed."""

import importlib.util
from pathlib import Path

import brief_uses
import torch
import truth

from compat._check.project import check

FOLDERS = [Path(importlib.util.find_spec(package).origin).parent for package in brief_uses.USES]


def test_check_finds_the_breaks_and_little_else():
    report = check(list(map(str, FOLDERS)), torch.__version__)
    found = {(finding.path, finding.place.line): finding for finding in report.findings}
    uses = [
        (str(file), use) for root in FOLDERS for file in root.rglob("*.py") for use in truth.uses_in(file)
    ]
    breaks = {(path, use.line): use.name for path, use in uses if use.breaks and not use.is_guarded}
    missed, false = sorted(breaks.keys() - found.keys()), sorted(found.keys() - breaks.keys())
    for path, line in missed:
        print(f"missed: {path}:{line}: {breaks[path, line]}")
    for place in false:
        print(f"false: {found[place]}")
    print(
        f"torch {torch.__version__}: {len(uses)} uses resolved; {len(breaks)} lines break unguarded, "
        f"{len(missed)} of them missed; {len(found)} lines reported, {len(false)} of them false"
    )
    assert breaks
    assert len(missed) <= 0.05 * len(breaks)
    assert len(false) <= 0.02 * len(found)
