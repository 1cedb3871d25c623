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
    """The edits are those of all threads, and so are the settings before torch 2.13."""
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock, _edited():
        yield


def compile_mended(inductor: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
    """`inductor` is the backend that `torch.compile` makes. Its backward must be set to compile at once."""
    if torch_matches(">=2.10"):
        with mended():
            return inductor(graph, inputs)
    # These releases have no such setting, and compile a static backward at its first run.
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    return compile_fx(graph, inputs, mended()(compile_fx_inner), inductor.config)


@contextlib.contextmanager
def _edited() -> Iterator[None]:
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
