"""Train a tiny model of every causal family for a step, with and without us, and write docs/families.md.

With names of families, it only prints.
"""

import argparse
import copy
import gc
import math
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from peak import peak_bytes
from torch._dynamo.backends.debugging import boxed_nop
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import compat.huggingface
from compat._graph import ops, read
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
APART_IN_ONE_ROW = "Kept apart in a batch of one row, and refused in any other"
APART, REFUSED, NO_TEXT = "Kept apart", "Refused", "Not tried: the model takes no rows of text with labels"
TOLERANCE, SECONDS, _LONGER = 1e-4, 600, 203
_MOST_OF_CHECKPOINTING, _MOST_MISPREDICTED = 1.02, 0.15


def _loss(output):
    return output.loss if "loss" in output else output.logits.square().mean()


def step(model, inputs):
    return tiny_models.step(model, inputs, _loss)


def _in_eager_mode(family, layers):
    torch.manual_seed(0)
    build = unusual_families.BUILDERS.get(family)
    model, inputs = build() if build else (tiny_models.tiny(family, layers), tiny_models.batch())
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        inputs["output_router_logits"] = True
    fresh = copy.deepcopy(model)
    want = [each.clone() for each in step(model, inputs)]
    assert relative_error(step(model, inputs), want) < TOLERANCE, "it does not repeat itself"
    return fresh, model, inputs, want


def _packing(model, inputs):
    """What becomes of two documents in a row. Only the second has labels, so the first must not matter."""
    ids = inputs.get("input_ids")
    if ids is None or "labels" not in inputs or inputs["labels"].shape != ids.shape:
        return NO_TEXT
    length, start = ids.shape[1], first_position(find(model).decoder)
    first = length // 2 - 3
    inputs = {name: each for name, each in inputs.items() if isinstance(each, torch.Tensor)}
    inputs["position_ids"] = torch.cat([torch.arange(first), torch.arange(length - first)])[None] + start
    if model.config.model_type == "xlm":  # it broadcasts none
        inputs["position_ids"] = inputs["position_ids"].expand_as(ids)
    inputs["labels"] = ids.index_fill(1, torch.arange(first + 1), -100)
    inputs["attention_mask"] = torch.ones_like(ids)
    others = inputs | {"input_ids": torch.cat([ids[:, :first].roll(1, 0).flip(1), ids[:, first:]], 1)}
    for rows, outcome in ((len(ids), APART), (1, APART_IN_ONE_ROW)):
        batches = ({name: each[:rows] for name, each in given.items()} for given in (inputs, others))
        try:
            steps = [[each.clone() for each in step(model, batch)] for batch in batches]
        except ValueError as error:
            if "packed documents" not in str(error):
                raise
        else:
            return outcome if relative_error(*steps) < TOLERANCE else WRONG
    return REFUSED


class _Backend:
    """It notes the values of its graphs that grow faster than the length, once that varies."""

    def __init__(self):
        self.dense = set()

    def __call__(self, graph, inputs):
        return tiny_models.without_kernels(graph, inputs, self._run)

    def _run(self, graph, inputs):
        for node in graph.graph.nodes:
            for value in [] if ops.is_view(node) else read.tensors(node):
                if isinstance(size := value.numel(), torch.SymInt) and size.node.hint:
                    hints = {
                        each: int(size.node.shape_env.size_hint(each)) for each in size.node.expr.free_symbols
                    }
                    small, large = (
                        size.node.expr.subs({each: x << n * (x >= _LONGER - 1) for each, x in hints.items()})
                        for n in (20, 21)
                    )
                    if large > 3 * small:
                        self.dense.add(node.name)
        return boxed_nop(graph, inputs)


class Peaks(NamedTuple):
    ours: int
    predicted: float
    checkpointing: int

    def __str__(self):
        share, predicted = self.ours / self.checkpointing, self.predicted / self.ours
        return f"peak {share:.2f} of checkpointing's, predicted {predicted:.2f}"


def _peaks(model, reference, inputs, handle):
    """With the gradients. A family that has no checkpointing is compared with itself as it is."""

    def peak(model):
        model.zero_grad()
        gc.collect()
        return peak_bytes(lambda: _loss(model(**inputs)).backward(), torch.device("cpu"))

    reference.config.use_cache = False  # or RoFormer fills its cache twice
    if reference.supports_gradient_checkpointing:
        checkpointed(reference)
    step(reference, inputs)
    return Peaks(peak(model), handle.report().predicted_peak or math.nan, peak(reference))


def built(family):
    try:
        return _in_eager_mode(family, tiny_models.LAYERS)
    except Exception:  # its config fixes its depth
        return _in_eager_mode(family, None)


_FINDINGS = {
    "recurrent blocks run whole, under checkpointing": "it is recurrent",
    "no blocks were found": "no blocks were found",
    "blocks that cannot be compiled run under checkpointing": "checkpointing: it cannot",
    "other blocks run under checkpointing": r"under checkpointing(?!: it (cannot|is recurrent))",
    "some blocks run unchanged": "as before in",
    "some blocks are not planned": r"no training step|: stock",
    "some blocks are not chunked": "not chunked",
    "a dense mask": "dense mask",
    "full logits": r"its loss:\n  (?!compiled, with no full logits\n[^\n]*chunks[^\n]*$)",
}


def _lacks(report):
    return [finding for finding, pattern in _FINDINGS.items() if re.search(pattern, report)]


class Verdict(NamedTuple):
    saving: str
    # The report or the error behind that.
    details: str
    packing: str = "Not tried"


def judge(family, is_thorough=True):
    """Without `is_thorough` it tries neither a longer batch nor packed documents."""
    try:
        model, reference, inputs, want = built(family)
    except Exception as error:
        return Verdict(NOT_BUILT, repr(error))
    backend = _Backend()
    handle = compat.huggingface.compile(model, backend=backend, chunk_tokens=32, recompute_attention=True)
    errors, graphs = [], []
    for _ in range(2):
        errors.append(relative_error(step(model, inputs), want))
        graphs.append([part.graphs for part in handle.report().parts])
    report, peaks = str(handle), _peaks(model, reference, inputs, handle)
    if not (missing := _lacks(report)) and is_thorough:
        longer = inputs | tiny_models.batch(tokens=_LONGER)
        errors.append(relative_error(step(model, longer), step(reference, longer)))
        missing = _lacks(report := str(handle)) or ["dense scores"] * bool(backend.dense)
    error, packing = torch.tensor(errors).max(), _packing(model, inputs) if is_thorough else "Not tried"
    is_right = error < TOLERANCE and graphs[0] == graphs[1] and packing != WRONG
    is_predicted = missing or abs(peaks.predicted / peaks.ours - 1) <= _MOST_MISPREDICTED
    if not (is_right and is_predicted and peaks.ours <= _MOST_OF_CHECKPOINTING * peaks.checkpointing):
        return Verdict(WRONG, f"{peaks}, error {error}, graphs {graphs}\n{report}", packing)
    if missing:
        return Verdict("; ".join(missing).capitalize(), f"{peaks} {sorted(backend.dense)}\n{report}", packing)
    return Verdict(FULL, str(peaks), packing)


def _give_up(*_):
    raise TimeoutError


def _judge_in_time(family):
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(SECONDS)
    try:
        return judge(family)
    except Exception:
        return Verdict(WRONG, traceback.format_exc())


def table_rows(groups):
    order = sorted(groups, key=lambda outcome: (outcome == NOT_BUILT, -len(groups[outcome])))
    return "\n".join(f"| {each} | {len(groups[each])} | {', '.join(groups[each])} |" for each in order)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    judge("llama", False)  # so that each fork finds torch's compiler imported
    families = arguments.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    savings, packings = defaultdict(list), defaultdict(list)
    with multiprocessing.get_context("fork").Pool(arguments.processes, maxtasksperchild=1) as pool:
        for family, verdict in zip(families, pool.imap(_judge_in_time, families), strict=True):
            savings[verdict.saving].append(family)
            packings[verdict.packing].append(family)
            print(f"== {family}: {verdict.saving}. {verdict.packing}\n{verdict.details}", flush=True)
    if not arguments.families:
        page = _PAGE.format(transformers.__version__, table_rows(savings), table_rows(packings))
        Path("docs/families.md").write_text(page)
    sys.exit(WRONG in savings)


_PAGE = """# Model families

`nox -s families` writes this page. It builds a tiny model of each causal family in transformers {},
with no dropout, and trains it for a step on a batch with left and right padding. Each
has eager's loss and gradients with [`compat.huggingface.compile`](huggingface.md), to within 1e-4.
With `recompute_attention=True`, each has a measured peak of at most 1.02 times checkpointing's. For each
with the full saving, the report's prediction is within 15% of that peak.

The full saving means chunks in every block, no dense mask and no full logits. It must hold again on a longer
batch, whose graphs serve all lengths, and no value in them may grow faster than the length. The other rows
name what is missing. The sweep builds no kernels, so its blocks with dense scores run under checkpointing.
Inductor plans those.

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
