"""A parameter that is unfrozen after its module was compiled silently gets no gradient.

Dynamo skips the guards of the tensors in a dict that has not changed, such as a module's parameters, and so
keeps a graph that computes no gradient for them. We add a guard that it cannot skip, only for a tensor that
was frozen in a graph with gradients on. One that is frozen later needs none, as autograd drops its gradient.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _records_gradients(output_graph: Any) -> bool:
    if torch.is_grad_enabled():
        return True
    # Guards that are loaded from a file come without their graph.
    graph = getattr(output_graph, "graph", None)
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled) if graph else []
    return any(node.args[0] for node in switches)


def _also_guard_frozen(original: Callable[..., None], self: Any, guard: Any, value: Any = None) -> None:
    from torch._dynamo.source import LocalSource
    from torch.utils.weak import TensorWeakRef

    original(self, guard, value)
    tensor = value() if isinstance(value, TensorWeakRef) else None
    if tensor is None or isinstance(guard.originating_source, LocalSource):
        return
    is_frozen = not tensor.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
    if is_frozen and _records_gradients(self.check_fn_manager.output_graph):
        code = [f"not {self.arg_ref(guard)}.requires_grad"]
        self.add_python_lambda_leaf_guard_to_root(code, code)


def _probe() -> torch.Tensor | None:
    layer = torch.nn.Linear(2, 1)
    compiled = torch.compile(layer, backend="aot_eager")
    for is_trained in (False, True):
        layer.weight.requires_grad_(is_trained)
        compiled(torch.ones(2)).backward()
    return layer.weight.grad


PATCH = Patch(
    name="unfrozen_parameter",
    summary="A parameter that is unfrozen after compiling gets no gradient",
    range=">=2.6,<2.12",
    upstream="https://github.com/pytorch/pytorch/issues/139476",
    edits=(Wrap("torch._dynamo.guards:GuardBuilder.TENSOR_MATCH", _also_guard_frozen),),
    probe=Probe(_probe, [[1.0, 1.0]]),
    changes_compiled_code=True,
)
