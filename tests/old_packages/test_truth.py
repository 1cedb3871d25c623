"""Judge what `compare.py` found on each release. The unit is a line of source on one release."""

import importlib.util
import json
import os
from collections import Counter
from pathlib import Path

import brief_uses

from compat._check.project import check


def test_check_finds_the_breaks_and_little_else():
    comparisons = [json.loads(file.read_text()) for file in Path(os.environ["COMPARISONS"]).glob("*.json")]
    assert len(comparisons) >= 3
    breaks, found = (sum(comparison[key] for comparison in comparisons) for key in ("breaks", "found"))
    missed, false = (sum(len(comparison[key]) for comparison in comparisons) for key in ("missed", "false"))
    print(f"{breaks} unguarded breaks, {missed} missed; {found} findings, {false} false")
    assert breaks
    assert missed <= 0.05 * breaks
    assert false <= 0.02 * found


def test_changes_of_behaviour_are_few_enough_to_read():
    folders = [importlib.util.find_spec(name).submodule_search_locations[0] for name in brief_uses.USES]
    report = check(folders, written_for="2.6")
    lines = [
        line for line in report.text().splitlines() if line.startswith("From ") or " changed in " in line
    ]
    print(f"{Counter(call.patch.name for call in report.changes)} in {len(lines)} lines")
    assert 0 < len(lines) < 100
