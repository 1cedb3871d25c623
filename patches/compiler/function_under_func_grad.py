"""Compiled `torch.func.grad`, `vjp`, `jacrev` and `vmap` ignore the backward of an `autograd.Function`.

Dynamo does not notice that the transform made its input require grad. It inlines the Function's forward, and
the transform differentiates that. The same happens in an ordinary `backward()` through a compiled `vmap`, and
`jvp` ignores the Function's `jvp`. Where Dynamo does notice, it builds a Function of its own, which the
transforms refuse with "must override the setup_context staticmethod". Torch 2.15 mends a plain `grad` only:
it still ignores the backward under `vmap`, and gives zero for `grad(grad(f))`.

We put the call into the graph whole, as `allow_in_graph` does, and AOTAutograd traces it by eager's rules.
That also works under `fullgraph=True`. Dynamo cannot guard what such a call reads. So we have it trace a
Function that reads Python state, as it would outside a transform, and run the two graphs as a Function that
the transforms accept.

- If Dynamo cannot trace a Function that reads Python state, the graph breaks there, as it does outside a
  transform. Inside `vjp` the call raises instead, since after a break the compiled pullback returns zeros.
- A Function without a `jvp` keeps torch's result in forward mode, as in `hessian`. Eager refuses it, and only
  the derivative of its forward is known.
"""

import contextlib
import dis
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

_NAME = "function_under_func_grad"


def _needs_grad_under_transform(variable: Any) -> bool:
    functorch, tensor = torch._C._functorch, variable.as_proxy().node.meta.get("example_value")
    while isinstance(tensor, torch.Tensor) and functorch.is_functorch_wrapped_tensor(tensor):
        inner = functorch.get_unwrapped(tensor)
        if tensor.requires_grad or inner.requires_grad:
            return True
        tensor = inner
    return False


def _tensor_variables(arguments: Any) -> list[Any]:
    from torch._dynamo.variables import TensorVariable, VariableTracker

    variables: list[Any] = []
    VariableTracker.visit(variables.append, arguments)
    return [variable for variable in variables if isinstance(variable, TensorVariable)]


def _active_transforms() -> list[str]:
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack()]


def _suits_transforms(kind: Any) -> bool:
    """Eager refuses any other Function, but a compiled job may have run it all along."""
    base = torch.autograd.Function
    has_rule = kind.generate_vmap_rule or kind.vmap is not base.vmap
    return kind.setup_context is not base.setup_context and (has_rule or "Vmap" not in _active_transforms())


def _reads_only_arguments(function: Any, seen: set[Any]) -> bool:
    """Whether all that it names outside itself is torch, math, or a function of which the same is true."""
    home = function.__name__ if isinstance(function, ModuleType) else getattr(function, "__module__", None)
    if isinstance(function, ModuleType | FunctionType) and str(home).partition(".")[0] in ("torch", "math"):
        return True
    if not isinstance(function, FunctionType):
        return False
    if function in seen:
        return True
    seen.add(function)
    named = [*inspect.getclosurevars(function).nonlocals.values(), *_globals_read(function)]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    named += [value for value in defaults if not isinstance(value, int | float | str | torch.dtype | None)]
    return all(_reads_only_arguments(value, seen) for value in named)


def _globals_read(function: FunctionType) -> list[Any]:
    codes, names = [function.__code__], set()
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        names |= {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return [function.__globals__[name] for name in names if name in function.__globals__]


def _can_stay_whole(kind: Any, arguments: list[Any]) -> bool:
    from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable

    methods = (kind.forward, kind.setup_context, kind.backward, kind.vmap, kind.jvp)
    plain = (TensorVariable, SymNodeVariable, ConstantVariable)
    return (
        _suits_transforms(kind)
        and all(_reads_only_arguments(method, set()) for method in methods)
        and all(isinstance(argument.realize(), plain) for argument in arguments)
    )


def _whole_call(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.utils import proxy_args_kwargs
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.misc import produce_trampoline_autograd_apply

    if function.source:
        install_guard(function.source.make_guard(GuardBuilder.ID_MATCH))
    apply = produce_trampoline_autograd_apply(function.fn_cls)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", apply, *proxy_args_kwargs(args, kwargs)))


def _is_inside_vjp(tx: Any) -> bool:
    return tx is not None and (
        tx.f_code is torch.func.vjp.__code__ or _is_inside_vjp(getattr(tx, "parent", None))
    )


def _keep_custom_derivative(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.exc import Unsupported

    if not torch._C._are_functorch_transforms_active():
        return original(self, tx, args, kwargs)
    kind, tensors = self.fn_cls, _tensor_variables((args, kwargs))
    trained = list(filter(_needs_grad_under_transform, tensors)) if torch.is_grad_enabled() else []
    is_forward_mode = "Jvp" in _active_transforms()
    has_own_jvp = is_forward_mode and kind.jvp is not torch.autograd.Function.jvp
    # Without a `jvp`, only torch's derivative of the forward can serve forward mode.
    if not (has_own_jvp if is_forward_mode else trained):
        return original(self, tx, args, kwargs)
    is_inlined = all(tensor.requires_grad is False for tensor in tensors)
    if is_inlined:
        mattered(_NAME, f"the derivative that {kind.__name__} defines would have been ignored")
    if _can_stay_whole(kind, [*args, *kwargs.values()]):
        return _whole_call(self, tx, args, kwargs)
    if has_own_jvp:
        raise Unsupported(f"compat's {_NAME}: {kind.__name__}.jvp reads Python state, and would be ignored")
    with contextlib.ExitStack() as stack:
        for tensor in trained:
            stack.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
            tensor.requires_grad = True
        try:
            return original(self, tx, args, kwargs)
        except Unsupported as error:
            if is_inlined and _is_inside_vjp(tx):
                raise RuntimeError(
                    f"Dynamo cannot trace {kind.__name__}, and a graph break inside torch.func.vjp loses the "
                    "gradient. Call vjp outside the compiled function"
                ) from error
            raise


def _apply_graphs(
    original: Callable[..., Any], self: Any, fwd: Any, bwd: Any, *args: Any, **kwargs: Any
) -> Any:
    transforms = _active_transforms() if torch._C._are_functorch_transforms_active() else []
    if not transforms or (transforms == ["Grad"] and torch_matches(">=2.15")):
        return original(self, fwd, bwd, *args, **kwargs)
    from compat.patches.compiler._transformable_apply import apply

    return apply(fwd, bwd, args, kwargs)


class _StraightThroughRound(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The backward needs nothing, but transforms insist on this method."""

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _probe() -> list[torch.Tensor]:
    def loss(x: torch.Tensor) -> torch.Tensor:
        return _StraightThroughRound.apply(x).sum()

    x = torch.tensor([0.3, 1.6])
    by_transform = torch.compile(torch.func.grad(loss), backend="aot_eager")(x)
    batched = torch.compile(torch.func.vmap(loss), backend="aot_eager")(x.requires_grad_())
    return [by_transform, *torch.autograd.grad(batched.sum(), x)]


PATCH = Patch(
    name=_NAME,
    summary="Compiled torch.func.grad or vmap ignores the backward of an autograd.Function",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/193279",
    edits=(
        Wrap("torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply", _keep_custom_derivative),
        Wrap("torch._functorch.autograd_function:AutogradFunctionApply.__call__", _apply_graphs),
    ),
    probe=Probe(_probe, [[1.0, 1.0], [1.0, 1.0]]),
    changes_compiled_code=True,
)
