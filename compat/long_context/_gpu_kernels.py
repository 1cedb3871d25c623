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

_PATCHES = ("cuda_dropout_masks", "cuda_reduction_race")
# This fusion of a norm's two backward sums can leave a gradient unwritten, or give it another dtype or shape.
_SETTINGS = {"triton.mix_order_reduction": False} if torch_matches(">=2.10,<2.15") else {}


@contextlib.contextmanager
def mended() -> Iterator[None]:
    from torch._inductor import config

    needed: list[Any] = []
    missing: list[Any] = []
    for patch in map(registry.lookup, _PATCHES):
        for edit in patch.edits if torch_matches(patch.range) else ():
            importlib.import_module(edit.module)  # an applied patch waits for it
            needed.append(edit)
            if registry.status()[patch.name].state is not State.APPLIED:
                missing.append(edit)
    keys: Any = torch.compiler.config
    digest = source_digest([mended, *(edit.wrapper for edit in needed)])
    tag = f"|gpu_kernels {digest}|{keys.cache_key_tag or ''}"
    made = make_edits(missing, None)
    try:
        with config.patch(_SETTINGS), keys.patch(cache_key_tag=tag):
            yield
    finally:
        undo_edits(made)
