"""A parameter that is unfrozen after its module was compiled silently gets no gradient.

Dynamo skips the guards of the tensors in a dict that has not changed, such as a module's parameters, and so
keeps a graph that computes no gradient for them. We add a guard that it cannot skip, only where the graph
depends on the flag: for a frozen tensor that it uses with gradients on, and for one whose flag the code
reads. Any other that is frozen later needs none, as autograd drops its gradient.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.versions import torch_matches


def _guard_in_python(builder: Any, guard: Any) -> None:
    code = [f"{builder.arg_ref(guard)} is {builder.get(guard.name)}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def _guard_flag(source: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, ChainedSource

    if isinstance(source, ChainedSource) and source.subguards_allowed():
        # Torch 2.6 skips the guards of a tensor's attributes too.
        check = _guard_in_python if torch_matches("<2.7") else GuardBuilder.CONSTANT_MATCH
        install_guard(AttrSource(source, "requires_grad").make_guard(check))


def _recorded_by_autograd(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    modes = [torch.is_grad_enabled()]
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            modes[-1] = node.args[0]
        elif node.target is torch.autograd.grad_mode._enter_inference_mode:
            modes.append(not node.args[0])
        elif node.target is torch.autograd.grad_mode._exit_inference_mode:
            modes.pop()
        elif modes[-1] and node.target not in ("detach", torch._C._autograd._get_data_attr):  # type: ignore[attr-defined]
            yield node


def _guard_frozen_inputs(original: Callable[..., Any], self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    recorded = set() if self.export else set(_recorded_by_autograd(gm.graph))
    for node in gm.graph.find_nodes(op="placeholder"):
        value, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        if isinstance(value, torch.Tensor) and argument and not argument.pass_arg_as_tensor:
            is_frozen = not value.requires_grad and (value.is_floating_point() or value.is_complex())
            if is_frozen and not recorded.isdisjoint(node.users):
                _guard_flag(argument.source)
    return original(self, gm, *args, **kwargs)


def _guard_flag_that_is_read(original: Callable[..., Any], self: Any, tx: Any) -> Any:
    if not tx.export:
        _guard_flag(self.source)
    return original(self, tx)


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
    edits=(
        Wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _guard_frozen_inputs),
        Wrap(
            "torch._dynamo.variables.tensor:TensorVariable.method_attr_requires_grad",
            _guard_flag_that_is_read,
        ),
    ),
    probe=Probe(_probe, [[1.0, 1.0]]),
    changes_compiled_code=True,
)
