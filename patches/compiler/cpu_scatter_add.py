"""On one CPU thread, Inductor gives wrong embedding gradients and wrong `index_add` sums.

With a single thread, which is torchrun's default, a vectorized scatter-add needs no atomics. Torch 2.6 then
overwrites instead of adding if the destination is contiguous, so a token that occurs twice gets the gradient
of one occurrence.

We send those stores down the path for any other destination, which adds lane by lane. The probe needs a C++
compiler.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _keep_accumulating(
    original: Callable[..., Any],
    self: Any,
    value: Any,
    var: str,
    index: Any,
    dtype: Any,
    accu_store: bool = False,
) -> Any:
    from torch._inductor.utils import IndentedBuffer

    if not accu_store:
        return original(self, value, var, index, dtype)
    lines = IndentedBuffer()
    self._load_or_store_non_contiguous(var, index, dtype, lines, value, accu_store=True)
    return lines


def _probe() -> torch.Tensor:
    from compat.patches.compiler._inductor_probe import require_compiler

    require_compiler(for_vector_code=True)
    torch.set_num_threads(1)
    table = torch.zeros(2, 32, requires_grad=True)
    look_up = torch.compile(lambda tokens: torch.nn.functional.embedding(tokens, table))
    return torch.autograd.grad(look_up(torch.tensor([0, 1, 1, 1])), table, torch.ones(4, 32))[0][:, 0]


PATCH = Patch(
    name="cpu_scatter_add",
    summary="On one CPU thread, Inductor gives wrong embedding gradients and index_add sums",
    range=">=2.6,<2.7",
    upstream="https://github.com/pytorch/pytorch/pull/131314",
    edits=(Wrap("torch._inductor.codegen.cpp:CppVecKernel._get_store_line", _keep_accumulating),),
    probe=Probe(_probe, [1.0, 3.0]),
    changes_compiled_code=True,
)
