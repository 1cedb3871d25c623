"""A compiled `autograd.Function` gives zero gradient if its forward ends in an in-place op or a no-op.

A cast to the same dtype is such a no-op, and so is `contiguous()` of a contiguous tensor. Dynamo in 2.11
returns the forward's intermediates as further outputs. When one of them is the very tensor that the forward
returns, autograd sends the gradient to that later copy, which the backward ignores.

We leave such intermediates out, and detach the others, whose gradient the backward never reads. The gradient
is then eager's.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_MODULE = "torch._dynamo.variables.higher_order_ops"


def _fake_tensor(variable: Any) -> Any:
    return variable.as_proxy().node.meta.get("example_value") if variable.is_tensor() else None


def _omit_repeats_of_outputs(
    original: Callable[..., Any], tx: Any, subtracer: Any, graph_output_vts: Any, *args: Any, **kwargs: Any
) -> Any:
    from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

    intermediates = original(tx, subtracer, graph_output_vts, *args, **kwargs)
    if subtracer.source_target != vars(AutogradFunctionApplyVariable)["_HOP_NAME"]:
        return intermediates
    returned = {id(tensor) for tensor in map(_fake_tensor, graph_output_vts) if tensor is not None}
    kept = [variable for variable in intermediates if id(_fake_tensor(variable)) not in returned]
    if len(kept) < len(intermediates):
        mattered("function_alias_zero_grad", "a compiled autograd.Function would have given zero gradient")
    return kept


def _detach_intermediates(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """An idle dropout returns a copy while it is traced, and its own input when it runs."""
    forward, backward = original(self, *args, **kwargs)
    (end,) = forward.find_nodes(op="output")
    outputs, saved = list(end.args[0][0]), end.args[0][1]
    gradients = backward.find_nodes(op="placeholder")
    with forward.inserting_before(end):
        for index, output in enumerate(outputs):
            is_tensor = isinstance(output.meta.get("example_value"), torch.Tensor)
            if is_tensor and gradients[index].name.startswith("unused_"):
                outputs[index] = forward.call_method("detach", (output,))
                outputs[index].meta.update(output.meta)
    end.args = ((tuple(outputs), saved),)
    return forward, backward


class _Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return (x * 3).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * 3


def _probe() -> torch.Tensor | None:
    x = torch.ones(2, requires_grad=True)
    torch.compile(lambda x: _Triple.apply(x), backend="aot_eager")(x).sum().backward()
    return x.grad


PATCH = Patch(
    name="function_alias_zero_grad",
    summary="A compiled autograd.Function that ends in an in-place op or a no-op cast gives zero gradient",
    range=">=2.11,<2.12",
    upstream="https://github.com/pytorch/pytorch/issues/180642",
    edits=(
        Wrap(f"{_MODULE}:collect_intermediate_outputs", _omit_repeats_of_outputs),
        Wrap(f"{_MODULE}:AutogradFunctionApplyVariable.handle_saved_tensors_wiring", _detach_intermediates),
    ),
    probe=Probe(_probe, [3.0, 3.0]),
    changes_compiled_code=True,
)
