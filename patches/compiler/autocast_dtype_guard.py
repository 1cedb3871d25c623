"""A function compiled under bfloat16 autocast keeps running in bfloat16 under float16, and the reverse.

Dynamo in 2.6 has no guard on the autocast dtype. We add one to every graph, beside the guard on grad mode, so
a function compiles once for each dtype.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _also_guard_autocast(original: Callable[..., None], self: Any, guard: Any) -> None:
    from compat.patches.compiler._autocast_dtypes import autocast_dtypes

    original(self, guard)
    traced_under = autocast_dtypes()
    self.guard_manager.root.add_lambda_guard(
        lambda frame_locals: autocast_dtypes() == traced_under, [f"autocast dtypes == {traced_under}"]
    )


def _probe() -> list[torch.dtype]:
    square = torch.compile(lambda x: x @ x, backend="aot_eager")
    dtypes = []
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            dtypes.append(square(torch.ones(2, 2)).dtype)
    return dtypes


PATCH = Patch(
    name="autocast_dtype_guard",
    summary="A compiled function does not recompile when the autocast dtype changes",
    range=">=2.6,<2.7",
    upstream="https://github.com/pytorch/pytorch/issues/112260",
    edits=(Wrap("torch._dynamo.guards:GuardBuilder.GRAD_MODE", _also_guard_autocast),),
    probe=Probe(_probe, [torch.bfloat16, torch.float16]),
    changes_compiled_code=True,
)
