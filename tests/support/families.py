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
from compat.huggingface._structure import find
from compat.huggingface._transformers import first_position
from support import tiny_models, unusual_families
from support.compiling import relative_error
from support.one_line import checkpointed

FULL, WRONG, NOT_BUILT = (
    "The full saving",
    "Wrong",
    "Not tried: no tiny model that trains in eager mode was built",
)
APART, REFUSED, NO_TEXT = "Kept apart", "Refused", "Not tried: the model takes no rows of text with labels"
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


def _packing(model, inputs):
    """What becomes of two documents in a row. Only the second has labels, so the first must not matter."""
    ids = inputs.get("input_ids")
    if ids is None or ids.ndim != 2 or "labels" not in inputs or "encoder_hidden_states" in inputs:
        return NO_TEXT
    rows, length = ids.shape
    first, start = length // 2 - 3, first_position(find(model).decoder)
    positions = torch.cat([torch.arange(first), torch.arange(length - first)]).expand(rows, -1) + start
    labels = ids.clone().index_fill_(1, torch.arange(first + 1), -100)
    packed = {"position_ids": positions, "labels": labels, "attention_mask": torch.ones_like(ids)}
    others = torch.cat([ids[:, :first].roll(1, 0).flip(1), ids[:, first:]], 1)
    try:
        steps = [[x.clone() for x in _step(model, packed | {"input_ids": each})] for each in (ids, others)]
    except ValueError as error:
        if "packed documents" not in str(error):
            raise
        return REFUSED
    return APART if relative_error(*steps) < _TOLERANCE else WRONG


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


def _built(family):
    try:
        return _in_eager_mode(family, tiny_models.LAYERS)
    except Exception:  # its config fixes its depth
        return _in_eager_mode(family, None)


def judge(family):
    """What the family gets, and the report or the error behind that."""
    try:
        model, inputs, want = _built(family)
    except Exception as error:
        return NOT_BUILT, repr(error)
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
        "a dense mask": "dense mask",
        "full logits": r"its loss:\n  (?!compiled, with no full logits\n[^\n]*chunks[^\n]*$)",
    }
    lacks = [finding for finding, pattern in findings.items() if re.search(pattern, report)]
    if not lacks and not abs(peaks.predicted / peaks.ours - 1) <= _MOST_MISPREDICTED:
        return WRONG, f"{peaks}\n{report}"
    return ("; ".join(lacks).capitalize() if lacks else FULL), f"{peaks}\n{report}"


def judge_packing(family):
    model, inputs, _ = _built(family)
    compat.huggingface.compile(model, backend=tiny_models.without_kernels, chunk_tokens=32)
    return _packing(model, inputs), ""


def _in_time(function, family):
    signal.alarm(_SECONDS)
    return function(family)


def _apart(function, family):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(_in_time, function, family).result()
        except Exception as error:
            return WRONG, f"{error!r}\n{error.__cause__}"


def _rows(groups):
    order = sorted(groups, key=lambda outcome: (outcome == NOT_BUILT, -len(groups[outcome])))
    return "\n".join(f"| {each} | {len(groups[each])} | {', '.join(groups[each])} |" for each in order)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--packing", action="store_true", help="try packed documents alone")
    arguments = parser.parse_args()
    chosen = arguments.families
    torch.set_num_threads(1)
    judge("llama")  # so that each fork finds torch's compiler imported
    savings, packings = defaultdict(list), defaultdict(list)
    for family in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        for function, groups in [(judge, savings), (judge_packing, packings)][arguments.packing :]:
            outcome, details = _apart(function, family)
            groups[outcome].append(family)
            shown = details.partition("\n")[0] if outcome == FULL else details
            print(f"== {family}: {outcome}\n{shown}".strip(), flush=True)
    if not chosen and not arguments.packing:
        Path("docs/families.md").write_text(
            _PAGE.format(transformers.__version__, _rows(savings), _rows(packings))
        )
    sys.exit(WRONG in savings or WRONG in packings)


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

## Packed documents

Each model then trains on rows of two documents, of which only the second has labels. They are kept apart if
other tokens in the first change neither the loss nor any gradient.

| Outcome | Count | Families |
|---|---|---|
{}
"""

if __name__ == "__main__":
    main()
