"""A parameter that is unfrozen after its module was compiled silently gets no gradient.

Dynamo skips the guards of the tensors in a dict that has not changed, such as a module's parameters. So the
graph that computes no gradient for them stays in use after `requires_grad_(True)`.

We add a guard that it cannot skip, and the function compiles again, as on later releases. The guard is only
where the graph depends on the flag: on a frozen tensor that is used with gradients on, and on one whose
`requires_grad` the code reads. Otherwise unfreezing compiles nothing. Nor does freezing, as autograd drops
the gradient.

The patch needs Dynamo's default, `inline_inbuilt_nn_modules=True`.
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
    from torch._dynamo.source import AttrSource, ChainedSource, GlobalSource

    if isinstance(source, ChainedSource | GlobalSource) and source.subguards_allowed():
        # Torch 2.6 skips the guards of a tensor's attributes too.
        check = _guard_in_python if torch_matches("<2.7") else GuardBuilder.CONSTANT_MATCH
        install_guard(AttrSource(source, "requires_grad").make_guard(check))


def _guard_flags_behind(tensor: Any) -> None:
    """Of the inputs that decide whether this traced tensor needs a gradient."""
    if tensor.source:
        return _guard_flag(tensor.source)
    node = tensor.as_proxy().node
    recorded, pending, seen = set(_recorded_by_autograd(node.graph)), [node], {node}
    while pending:
        node = pending.pop()
        if (argument := node.meta.get("grapharg")) and _may_need_a_gradient(node):
            _guard_flag(argument.source)
        elif node in recorded:
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)


def _may_need_a_gradient(placeholder: torch.fx.Node) -> bool:
    value, argument = placeholder.meta.get("example_value"), placeholder.meta.get("grapharg")
    is_given = isinstance(value, torch.Tensor) and argument and not argument.pass_arg_as_tensor
    return bool(is_given and (value.is_floating_point() or value.is_complex()))  # type: ignore[union-attr]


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


def _same_tensors(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    """An op in place, or a cast that changes nothing, returns its operand even without gradients."""
    yield node
    for user in node.users:
        if user.meta.get("example_value") is node.meta["example_value"]:
            yield from _same_tensors(user)


def _guard_frozen_inputs(original: Callable[..., Any], self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    recorded = set() if self.export else set(_recorded_by_autograd(gm.graph))
    for node in gm.graph.find_nodes(op="placeholder"):
        is_frozen = _may_need_a_gradient(node) and not node.meta["example_value"].requires_grad
        if is_frozen and any(not recorded.isdisjoint(each.users) for each in _same_tensors(node)):
            _guard_flag(node.meta["grapharg"].source)
    return original(self, gm, *args, **kwargs)


def _guard_flag_that_is_read(original: Callable[..., Any], self: Any, tx: Any) -> Any:
    if not tx.export:
        _guard_flags_behind(self)
    return original(self, tx)


def _guard_frozen_operands(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """If no operand needs a gradient, the graph has the Function's forward alone, which may detach them."""
    from torch._dynamo.variables import TensorVariable

    for operand in args if torch.is_grad_enabled() and not tx.export else ():
        if (
            isinstance(operand, TensorVariable)
            and not operand.requires_grad
            and operand.dtype.is_floating_point
        ):
            _guard_flags_behind(operand)
    return original(self, tx, args, kwargs)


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
        Wrap("torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply", _guard_frozen_operands),
        Wrap(
            "torch._dynamo.variables.tensor:TensorVariable.method_attr_requires_grad",
            _guard_flag_that_is_read,
        ),
    ),
    probe=Probe(_probe, [[1.0, 1.0]]),
    changes_compiled_code=True,
)
