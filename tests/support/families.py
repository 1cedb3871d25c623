"""Train a tiny model of every causal family for a step, with and without us, and write docs/families.md.

With names of families, it only prints.
"""

import argparse
import concurrent.futures
import gc
import math
import multiprocessing
import re
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from peak import peak_bytes
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import compat.huggingface
from support import tiny_models, unusual_families
from support.compiling import relative_error
from support.one_line import checkpointed

FULL, WRONG, NOT_BUILT = (
    "The full saving",
    "Wrong",
    "Not tried: no tiny model that trains in eager mode was built",
)
_TOLERANCE, _SECONDS = 1e-4, 300
_MOST_OF_CHECKPOINTING, _MOST_MISPREDICTED = 1.02, 0.15


def _loss(output):
    return output.loss if "loss" in output else output.logits.square().mean()


def _step(model, inputs):
    return tiny_models.step(model, inputs, _loss)


def _in_eager_mode(family, layers):
    torch.manual_seed(0)
    build = unusual_families.BUILDERS.get(family)
    model, inputs = build() if build else (tiny_models.tiny(family, layers), tiny_models.batch())
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        inputs["output_router_logits"] = True
    want = [each.clone() for each in _step(model, inputs)]
    assert relative_error(_step(model, inputs), want) < _TOLERANCE, "it does not repeat itself"
    return model, inputs, want


class Peaks(NamedTuple):
    ours: int
    predicted: float
    checkpointing: int

    def __str__(self):
        share, predicted = self.ours / self.checkpointing, self.predicted / self.ours
        return f"peak {share:.2f} of checkpointing's, predicted {predicted:.2f}"


def _peaks(model, inputs, handle):
    """With the gradients. A family that has no checkpointing is compared with itself as it is."""

    def peak():
        model.zero_grad()
        gc.collect()
        return peak_bytes(lambda: _loss(model(**inputs)).backward(), torch.device("cpu"))

    ours, predicted = peak(), handle.report().predicted_peak or math.nan
    handle.remove()
    model.config.use_cache = False  # or RoFormer fills its cache twice
    if model.supports_gradient_checkpointing:
        checkpointed(model)
    return Peaks(ours, predicted, peak())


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
        handle = compat.huggingface.compile(
            model, backend=tiny_models.without_kernels, chunk_tokens=32, recompute_attention=True
        )
    except ValueError as error:
        return f"Refused: {str(error).partition(' ')[2]}", ""
    errors, graphs = [], []
    for _ in range(2):
        errors.append(relative_error(_step(model, inputs), want))
        graphs.append([part.graphs for part in handle.report().parts])
    error, report = torch.tensor(errors).max(), str(handle)
    if not error < _TOLERANCE or graphs[0] != graphs[1]:
        return WRONG, f"error {error}, {graphs}\n{report}"
    peaks = _peaks(model, inputs, handle)
    if not peaks.ours <= _MOST_OF_CHECKPOINTING * peaks.checkpointing:
        return WRONG, f"{peaks}\n{report}"
    findings = {
        "recurrent blocks run whole, under checkpointing": "it is recurrent",
        "no blocks were found": "no blocks were found",
        "blocks that cannot be compiled run under checkpointing": "checkpointing: it cannot",
        "other blocks run under checkpointing": r"under checkpointing(?!: it (cannot|is recurrent))",
        "some blocks run as before": "as before in",
        "some blocks are not planned": r"no training step|: stock",
        "some blocks are not chunked": "not chunked",
        "blocks run several times, so there is no prediction": "several times",
        "a dense mask": "dense mask",
        "full logits": r"its loss:\n  (?!compiled, with no full logits\n[^\n]*chunks[^\n]*$)",
    }
    lacks = [finding for finding, pattern in findings.items() if re.search(pattern, report)]
    if not lacks and not abs(peaks.predicted / peaks.ours - 1) <= _MOST_MISPREDICTED:
        return WRONG, f"{peaks}\n{report}"
    return ("; ".join(lacks).capitalize() if lacks else FULL), f"{peaks}\n{report}"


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
        shown = details.partition("\n")[0] if outcome == FULL else details
        print(f"== {family}: {outcome}", shown, sep="\n", flush=True)
    if not chosen:
        write_page(groups)
    sys.exit(WRONG in groups)


_PAGE = """# Model families

`nox -s families` writes this page. It builds a tiny model of each causal family in transformers {},
with no dropout, and trains it for a step on a batch with left and right padding. Each
has eager's loss and gradients with [`compat.huggingface.compile`](huggingface.md), to within 1e-4.
With `recompute_attention=True`, each has a measured peak of at most 1.02 times checkpointing's. For each
with the full saving, the report's prediction is within 15% of that peak.

The full saving means chunks in every block, no dense mask and no full logits. The other rows name what is
missing. The sweep builds no kernels, so its blocks with dense scores run under checkpointing. Inductor plans
those.

| Outcome | Count | Families |
|---|---|---|
{}
"""

if __name__ == "__main__":
    main()
