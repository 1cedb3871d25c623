"""Train a tiny model of every causal family for a step, with and without us, and write docs/families.md.

With names of families, it only prints.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import signal
import sys
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import compat.huggingface
from support import tiny_models, unusual_families
from support.compiling import relative_error

FULL, WRONG, NOT_BUILT = (
    "The full saving",
    "Wrong",
    "Not tried: no tiny model that trains in eager mode was built",
)
_TOLERANCE, _SECONDS = 1e-4, 300


def _step(model, inputs):
    return tiny_models.step(
        model, inputs, lambda out: out.loss if "loss" in out else out.logits.square().mean()
    )


def _in_eager_mode(family, layers):
    torch.manual_seed(0)
    build = unusual_families.BUILDERS.get(family)
    model, inputs = build() if build else (tiny_models.tiny(family, layers), tiny_models.batch())
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        inputs["output_router_logits"] = True
    want = [each.clone() for each in _step(model, inputs)]
    assert relative_error(_step(model, inputs), want) < _TOLERANCE, "it does not repeat itself"
    return model, inputs, want


def judge(family):
    """What the family gets, and the report or the error behind that."""
    errors = []
    for layers in (tiny_models.LAYERS, None):
        try:
            model, inputs, want = _in_eager_mode(family, layers)
            break
        except Exception as error:
            errors.append(repr(error))
    else:
        return NOT_BUILT, " ".join(errors)
    try:
        handle = compat.huggingface.compile(model, backend=tiny_models.without_kernels, chunk_tokens=32)
    except ValueError as error:
        return f"Refused: {str(error).partition(' ')[2]}", ""
    error, report = relative_error(_step(model, inputs), want), str(handle)
    _step(model, inputs)
    graphs = [re.findall(r"graphs: \d+", each) for each in (report, str(handle))]
    if not error < _TOLERANCE or graphs[0] != graphs[1]:
        return WRONG, f"error {error}, {graphs}\n{report}"
    findings = {
        "recurrent or convolutional blocks run as before": "recurrent or",
        "no blocks were found": r"no blocks are compiled\n(?!(.*\n)*  runs as before)",
        "blocks that cannot be compiled run as before": r"\d x .*:\n  runs as before: it cannot",
        "some blocks are not planned": r"no training step|in calls that pass a cache|: stock",
        "some blocks are not chunked": "not chunked",
        "a dense mask": "dense mask",
        "full logits": r"its loss:\n  (?!compiled, with no full logits\n[^\n]*chunks[^\n]*$)",
    }
    lacks = [finding for finding, pattern in findings.items() if re.search(pattern, report)]
    return ("; ".join(lacks).capitalize() if lacks else FULL), report


def _judge_in_time(family):
    signal.alarm(_SECONDS)
    return judge(family)


def _apart(family):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(_judge_in_time, family).result()
        except Exception as error:
            return WRONG, f"{error!r}\n{error.__cause__}"


def write_page(groups):
    order = sorted(groups, key=lambda outcome: (outcome != FULL, outcome == NOT_BUILT, -len(groups[outcome])))
    rows = [f"| {outcome} | {len(groups[outcome])} | {', '.join(groups[outcome])} |" for outcome in order]
    Path("docs/families.md").write_text(_PAGE.format(transformers.__version__, "\n".join(rows)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    chosen = parser.parse_args().families
    torch.set_num_threads(1)
    judge("llama")  # so that each fork finds torch's compiler imported
    groups = defaultdict(list)
    for family in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome, details = _apart(family)
        groups[outcome].append(family)
        print(f"== {family}: {outcome}", *[details][: outcome != FULL], sep="\n", flush=True)
    if not chosen:
        write_page(groups)
    sys.exit(WRONG in groups)


_PAGE = """# Model families

`nox -s families` writes this page. It builds a tiny model of each causal family in transformers {},
with no dropout, and trains it for a step on a batch with left and right padding. Each
has eager's loss and gradients with [`compat.huggingface.compile`](huggingface.md), to within 1e-4.

The full saving means chunks in every block, no dense mask and no full logits. The other rows name what is
missing. A block that is not planned keeps torch's own choice of what to save. Attention dropout, which some
families have by default, brings back the dense mask.

| Outcome | Count | Families |
|---|---|---|
{}
"""

if __name__ == "__main__":
    main()
