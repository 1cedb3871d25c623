"""The docs' code runs, and their generated parts are current."""

import re
from pathlib import Path

import pytest
import support_table
from support.processes import script

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.render(), "run nox -s support-table"


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        pytest.param("README.md", "", marks=pytest.mark.integration),
        pytest.param("docs/usage.md", "by skip=", marks=pytest.mark.integration),
        pytest.param("docs/long-context.md", "recompute in chunks of", marks=pytest.mark.integration),
        pytest.param("docs/architecture.md", "recompute in chunks of 1024", marks=pytest.mark.integration),
    ],
)
def test_code_blocks_run(page, printed):
    assert code_blocks(page)
    assert printed in script("\n".join(code_blocks(page)), ROOT / "examples").stdout


def test_the_guide_to_own_patches():
    patch, apply, test = code_blocks("docs/own-patches.md")
    assert patch == (ROOT / "examples/own_patch.py").read_text()
    script(f"{apply}\n{test}\ntest_patch()", ROOT / "examples")
