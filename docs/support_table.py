"""Write support.md from the registry."""

from pathlib import Path

from compat._engine import registry, versions

PAGE = Path(__file__).with_name("support.md")
INTRODUCTION = """\
# Support table

Generated from the registry by `nox -s support-table`.

`x`: the patch is selected; its probe fails on stock torch and passes when patched. `!`: the release has the
fault and there is no safe patch, so `doctor` reports it. Empty: not needed.

Tested releases: {releases}.
"""


def render() -> str:
    minors = [release.rpartition(".")[0] for release in versions.TESTED_RELEASES]
    rows = [["Patch", *minors, "Range", "Symptom"], ["---"] * (len(minors) + 3)]
    for patch in registry.patches.values():
        mark = "x" if patch.edits else "!"
        marks = [mark * registry.is_in_range(patch, release) for release in versions.TESTED_RELEASES]
        link = f" ([report]({patch.upstream}))" if patch.upstream else ""
        rows.append([f"`{patch.name}`", *marks, f"`{patch.range}`", patch.summary + link])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"{INTRODUCTION.format(releases=', '.join(versions.TESTED_RELEASES))}\n{table}"


if __name__ == "__main__":
    PAGE.write_text(render())
