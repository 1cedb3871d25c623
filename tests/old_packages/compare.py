"""`python compare.py OUT.json` compares `check`, which reads an index, with the torch that is installed."""

import gc
import importlib.util
import json
import sys
from pathlib import Path

import brief_uses
import torch
import truth

from compat._check.project import check


def true_breaks(folders):
    uses = [
        (str(file), use) for root in folders for file in root.rglob("*.py") for use in truth.uses_in(file)
    ]
    # Such as DeepSpeed's `Module._old_apply`, which is there by the time that it is read.
    own = {(path, use.name) for path, use in uses if use.assigns}
    return {
        (path, use.line): use.name
        for path, use in uses
        if use.breaks and not use.is_guarded and (path, use.name) not in own
    }


if __name__ == "__main__":
    gc.set_threshold(100_000)  # syntax trees would set off the collector again and again
    folders = [Path(importlib.util.find_spec(package).origin).parent for package in brief_uses.USES]
    findings = check(list(map(str, folders)), torch.__version__).findings
    found, breaks = {(f.path, f.place.line): f for f in findings}, true_breaks(folders)
    comparison = {
        "breaks": len(breaks),
        "found": len(found),
        "missed": [
            f"{path}:{line}: {breaks[path, line]}" for path, line in sorted(breaks.keys() - found.keys())
        ],
        "false": [str(found[place]) for place in sorted(found.keys() - breaks.keys())],
    }
    Path(sys.argv[1]).write_text(json.dumps(comparison))
    print(f"torch {torch.__version__}:", json.dumps(comparison, indent=2))
