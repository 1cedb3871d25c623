"""Judge what `compare.py` found on each release. The unit is a line of source on one release."""

import json
import os
from pathlib import Path


def test_check_finds_the_breaks_and_little_else():
    comparisons = [json.loads(file.read_text()) for file in Path(os.environ["COMPARISONS"]).glob("*.json")]
    assert len(comparisons) >= 3
    breaks, found = (sum(comparison[key] for comparison in comparisons) for key in ("breaks", "found"))
    missed, false = (sum(len(comparison[key]) for comparison in comparisons) for key in ("missed", "false"))
    print(f"{breaks} unguarded breaks, {missed} missed; {found} findings, {false} false")
    assert breaks
    assert missed <= 0.05 * breaks
    assert false <= 0.02 * found
