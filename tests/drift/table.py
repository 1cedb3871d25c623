"""Hold the records in a folder to changes.toml, and write docs/behaviour-changes.md: `table.py FOLDER`."""

import fnmatch
import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import tomllib

from compat._engine import registry, versions
from compat.patches.optimizers.dcp_newer_settings import NEWER_SETTINGS

MINORS = [release.rpartition(".")[0] for release in versions.TESTED_RELEASES]
CHANGES = tomllib.loads(Path(__file__).with_name("changes.toml").read_text())["change"]
PAGE = Path(__file__).parents[2] / "docs/behaviour-changes.md"
TEXT = """\
# What torch changed between {oldest} and {newest}

These calls still run after an upgrade, but give another result. `nox -s drift` writes this page, by
[measuring](#the-method) all {releases} releases.

## Kept by `written_for`

[`apply_all(written_for=...)`](upgrade.md) selects each patch whose change came after that release.

| From | Change | Patch |
|---|---|---|
{kept}

## Not kept

A row with * comes from torch's release notes for 2.7 to 2.15, and is not measured.

| From | Change | Why not |
|---|---|---|
{not_kept}

## Mended bugs

`written_for` never brings these back.

| Changed in | Bug |
|---|---|
{mended_bug}

## New defaults that act as the old ones did

| From | Default |
|---|---|
{same_behaviour}

## The method

Each release gives about {results:,} results on a Linux CPU:

- values and gradients of torch's OpInfo samples, as {oldest} draws them and moved to ties and bounds;
- the default arguments of its public functions, and the defaults of its settings;
- eight steps of each optimizer and scheduler;
- seeded draws, starting weights and data orders;
- single calls that the release notes name.

Two results differ if they are more than 1e-5 apart, relatively. The session fails on any difference between
two releases in a row that this page does not explain. It also runs each release with
`written_for="{oldest}"`, and fails on any difference from {oldest} but those in the last three tables.
CUDA's kernels are not measured.
"""


def is_same(old, new):
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, np.ndarray | float) and isinstance(new, np.ndarray | float):
        return np.shape(old) == np.shape(new) and np.allclose(old, new, 1e-5, 1e-6, equal_nan=True)
    return type(old) is type(new) and old == new


def differences(old, new):
    return [name for name in new if name in old and not is_same(old[name], new[name])]


def row_of(name, rows):
    return next(
        (row for row in rows if any(fnmatch.fnmatchcase(name, p) for p in row.get("found", ()))), None
    )


def faults_between(old, new, minor):
    rows, explained = [row for row in CHANGES if minor in row["releases"]], []
    for name in differences(old, new):
        if row := row_of(name, rows):
            explained.append(row)
        else:
            yield f"{minor}: no row explains {name}"
        if name.startswith("saved settings"):
            for key in set(new[name].split()) - set(old[name].split()) - NEWER_SETTINGS.keys():
                yield f"{minor}: dcp_newer_settings lacks {key}, of {name}"
    for row in rows:
        if "found" in row and row not in explained:
            yield f"{minor}: nothing differs for {row['found']}"
        single_calls = [name for name in row.get("found", ()) if name.startswith("behaviour ")]
        for name in (*row.get("shown_by", ()), *single_calls):
            if name not in old or name not in new:
                yield f"{minor}: {name} did not run"


def faults_when_kept(oldest, stock, kept, minor):
    rows = [
        row
        for row in CHANGES
        if "patch" not in row and MINORS.index(row["releases"][0]) <= MINORS.index(minor)
    ]
    yield from (
        f"{minor} with written_for: {name} raises" for name in stock.keys() & oldest.keys() - kept.keys()
    )
    for name in differences(oldest, kept):
        if not row_of(name, rows):
            yield f"{minor} with written_for: {name} is not as on {MINORS[0]}"


def line_of(row):
    if patch := registry.patches.get(row.get("patch")):
        return f"| {patch.change.release} | {patch.summary} | [`{patch.name}`](patches.md#{patch.name}) |"
    cells = [
        ", ".join(row["releases"]),
        row["what"] + ("" if "found" in row else " *"),
        *filter(None, [row.get("why")]),
    ]
    return f"| {' | '.join(cells)} |"


def page(results):
    tables = {}
    for row in sorted(CHANGES, key=lambda row: MINORS.index(row["releases"][0])):
        tables.setdefault(row.get("kind", "kept").replace(" ", "_"), []).append(line_of(row))
    filled = {kind: "\n".join(lines) for kind, lines in tables.items()}
    return TEXT.format(
        oldest=MINORS[0], newest=MINORS[-1], releases=len(MINORS), results=round(results, -3), **filled
    )


def main():
    def read(name):
        return pickle.loads(Path(sys.argv[1], f"{name}.pickle").read_bytes())

    oldest, faults = read(MINORS[0]), []
    for before, minor in itertools.pairwise(MINORS):
        stock = read(minor)
        faults += [
            *faults_between(read(before), stock, minor),
            *faults_when_kept(oldest, stock, read(f"{minor}-kept"), minor),
        ]
    if faults:
        sys.exit("\n".join(faults))
    PAGE.write_text(page(len(oldest)))


if __name__ == "__main__":
    main()
