"""The docs' code runs, and their generated parts are current."""

import re
from pathlib import Path

import pytest
import support_table
import torch
from support.processes import script
from support.ranks import rank_device, run_ranks
from support.tiny_models import batch, tiny

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.render(), "run nox -s support-table"


def test_the_patches_page_is_current():
    page = support_table.PATCHES_PAGE.read_text()
    assert page == support_table.render_patches(), "run nox -s support-table"


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not leads_somewhere(page, link)] == []


PRINTED = {
    "docs/architecture.md": "recompute in chunks of 1024",
    "docs/long-context.md": "recompute in chunks of",
    "docs/usage.md": "by skip=",
    "docs/longer-sequences.md": "no full logits",
}
# The first downloads a model, and the second waits for Inductor.
SLOW = ["README.md", "docs/longer-sequences.md"]
RUN_BELOW = ["docs/own-patches.md", "docs/zero3.md"]


@pytest.mark.integration
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
        for name in sorted(str(page.relative_to(ROOT)) for page in PAGES)
        if code_blocks(name) and name not in RUN_BELOW
    ],
)
def test_code_blocks_run(page):
    assert PRINTED.get(page, "") in script("\n".join(code_blocks(page)), ROOT / "examples").stdout


def run_the_guide_to_zero3():
    from deepspeed_on_cpu import prepare_deepspeed

    prepare_deepspeed()
    import deepspeed

    model = tiny("llama", layers=1, use_cache=False)
    names = {"deepspeed": deepspeed, "model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    names["batch"] = {name: each.to(rank_device()) for name, each in batch("none", tokens=8).items()}
    stage = {
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 10**5,
            "stage3_param_persistence_threshold": 0,  # or weights this small are never gathered
        },
        "zero_allow_untested_optimizer": True,
    }
    names["config"] = {"train_micro_batch_size_per_gpu": 2, **stage}
    with torch.no_grad():
        eager_loss = model.to(rank_device())(**names["batch"]).loss.item()
    exec(*code_blocks("docs/zero3.md"), names)
    return names["loss"].item(), eager_loss, names["handle"].stats()


@pytest.mark.slow
@pytest.mark.integration
def test_the_guide_to_zero3():
    ((loss, eager_loss, stats),) = run_ranks(run_the_guide_to_zero3, world=1)
    assert loss == pytest.approx(eager_loss, rel=1e-4)
    assert stats.peak_gathered_bytes > 0
    assert stats.total_gathers == 0, "a weight was gathered outside the graph"


@pytest.mark.slow
@pytest.mark.integration
def test_the_fine_tuning_example():
    run = "import sys, finetune; sys.argv[1:] = ['--tokens=1024']; finetune.main()"
    printed = script(run, ROOT / "examples").stdout
    ours, theirs = map(int, re.findall(r"(\d+) MiB with", printed))
    assert ours < theirs


def test_the_guide_to_own_patches():
    patch, apply, test = code_blocks("docs/own-patches.md")
    assert patch == (ROOT / "examples/own_patch.py").read_text()
    script(f"{apply}\n{test}\ntest_patch()", ROOT / "examples")
