"""Keep Inductor's faults on a GPU out of the code that we have it compile, with or without `apply_all()`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from compat._engine import registry
from compat._engine.source_digest import source_digest
from compat._engine.versions import torch_matches

_PATCHES = ("cuda_dropout_masks", "cuda_reduction_race")
# This fusion of a norm's two backward sums can leave a gradient unwritten, or give it another dtype or shape.
_SETTINGS = {"triton.mix_order_reduction": False} if torch_matches(">=2.10,<2.15") else {}


@contextlib.contextmanager
def mended() -> Iterator[None]:
    """The edits are those of all threads, and so are the settings before torch 2.13."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor import config

    patches: list[Any] = [each for each in map(registry.lookup, _PATCHES) if torch_matches(each.range)]
    digest = source_digest([mended, *(edit.wrapper for patch in patches for edit in patch.edits)])
    keys: Any = torch.compiler.config
    with compile_lock, contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(registry.edits_in_force(patch.name))
        tag = f"|gpu_kernels {digest}|{keys.cache_key_tag or ''}"
        with config.patch(_SETTINGS), keys.patch(cache_key_tag=tag):
            yield


def compile_mended(inductor: Any, graph: torch.fx.GraphModule, inputs: Any) -> Any:
    """`inductor` is the backend that `torch.compile` makes. Its backward must be set to compile at once."""
    if torch_matches(">=2.10"):
        with mended():
            return inductor(graph, inputs)
    # These releases have no such setting, and compile a static backward at its first run.
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    return compile_fx(graph, inputs, mended()(compile_fx_inner), inductor.config)
