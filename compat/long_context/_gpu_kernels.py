"""Keep Inductor's faults on a GPU out of the code that we have it compile, with or without `apply_all()`."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from compat._engine import registry
from compat._engine.edits import make_edits, undo_edits
from compat._engine.report import State
from compat._engine.source_digest import source_digest
from compat._engine.versions import torch_matches
from compat.patches.compiler import cuda_dropout_masks, cuda_reduction_race

_PATCHES = [
    each.PATCH for each in (cuda_dropout_masks, cuda_reduction_race) if torch_matches(each.PATCH.range)
]
# This fusion of a norm's two backward sums can leave a gradient unwritten, or give it another dtype or shape.
_SETTINGS = {"triton.mix_order_reduction": False} if torch_matches(">=2.10,<2.15") else {}


@contextlib.contextmanager
def mended() -> Iterator[None]:
    from torch._inductor import config

    edits = []
    for patch in _PATCHES:
        for edit in patch.edits:
            importlib.import_module(edit.module)
        if registry.status()[patch.name].state is not State.APPLIED:
            edits += patch.edits
    keys: Any = torch.compiler.config
    tag = f"|gpu_kernels {source_digest([mended])}|{keys.cache_key_tag or ''}"
    made = make_edits(edits, None)
    try:
        with config.patch(_SETTINGS), keys.patch(cache_key_tag=tag):
            yield
    finally:
        undo_edits(made)
