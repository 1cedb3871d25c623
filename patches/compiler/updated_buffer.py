"""Gradients are wrong in a compiled layer that updates a buffer, such as a running scale or a memory bank.

The partitioner saves an input instead of what was computed from it, and does not ask whether the graph
overwrites that input. Inductor even drops the `clone()` with which a model keeps the old value. So after
`y = x * (scale + 1)` and `scale.add_(10)`, the backward reads the new scale, and an EMA codebook gets
gradients for the next step's codes. Before 2.9, such a backward can also repeat the update.

We let any partitioner choose. If its backward would read such an input, it gets the values that the forward
made from it, or a copy of the part that it reads if that is smaller. It does not repeat the update. This
holds for any backend with AOTAutograd, and under `compat.zero3`. Every other graph is unchanged.

- The saved values come on top of `activation_memory_budget`.
- An update outside the graph, such as after a graph break, is not covered. Torch raises
  "modified by an inplace operation" for it, unless it goes through `.data`, which hides a write from all of
  torch. Only a copy of every saved input would guard against that.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered


def _keep_old_values(
    original: Callable[..., Any], joint_module: Any, saved_values: Any, *args: Any, **kwargs: Any
) -> Any:
    from compat.patches.compiler._overwritten_inputs import old_values_kept

    with old_values_kept(joint_module.graph, saved_values, kwargs["num_fwd_outputs"]) as saved:
        if saved is None:
            return original(joint_module, saved_values, *args, **kwargs)
        mattered("updated_buffer", "a backward would have read a tensor that its forward overwrites")
        return original(joint_module, saved, *args, **kwargs)


def _scale_then_update(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    y = x * (scale + 1)
    scale.add_(10)
    return y


def _probe() -> torch.Tensor | None:
    x = torch.ones(2, requires_grad=True)
    torch.compile(_scale_then_update, backend="aot_eager")(x, torch.ones(2)).sum().backward()
    return x.grad


PATCH = Patch(
    name="updated_buffer",
    summary="A compiled backward reads a buffer that its forward has since updated",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/pull/197039",
    edits=(Wrap("torch._functorch.partitioners:_extract_fwd_bwd_modules", _keep_old_values),),
    probe=Probe(_probe, [2.0, 2.0]),
    changes_compiled_code=True,
)
