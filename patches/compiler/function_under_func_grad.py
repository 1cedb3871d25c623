"""Under `torch.compile(torch.func.grad(f))`, the backward of an `autograd.Function` is silently ignored.

Dynamo does not notice that the transform made its input require grad. It inlines the Function's forward, and
the transform differentiates that. Where this would happen we put the call into the graph whole, as
`allow_in_graph` does, and AOTAutograd traces it by eager's rules. A graph break would not do: after one
inside `torch.func.vjp`, the compiled pullback returns zeros.

`vmap` hides in the same way that an input requires grad, also from an ordinary `backward()`. Where Dynamo
does notice, it builds a Function of its own that the transforms refuse. The whole call mends both.
Torch 2.15 mends a plain `grad` only: not `vmap`, nor the second derivative, which comes out as zero.

Dynamo cannot guard what a whole call reads. A Function that reads Python state is left alone, with a warning.
"""

import dis
import inspect
import logging
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

log = logging.getLogger("compat")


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


def _keep_custom_backward(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.utils import proxy_args_kwargs
    from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.misc import produce_trampoline_autograd_apply

    in_transform = torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
    tensors = _tensor_variables((args, kwargs)) if in_transform else []
    if not any(map(_needs_grad_under_transform, tensors)):
        return original(self, tx, args, kwargs)
    methods = (self.fn_cls.forward, self.fn_cls.setup_context, self.fn_cls.backward, self.fn_cls.vmap)
    is_inlined = all(tensor.requires_grad is False for tensor in tensors)
    plain = (TensorVariable, SymNodeVariable, ConstantVariable)
    if (
        _suits_transforms(self.fn_cls)
        and all(_reads_only_arguments(method, set()) for method in methods)
        and all(isinstance(argument.realize(), plain) for argument in (*args, *kwargs.values()))
    ):
        if self.source:
            install_guard(self.source.make_guard(GuardBuilder.ID_MATCH))
        if is_inlined:
            mattered("function_under_func_grad", f"{self.fn_cls.__name__}.backward would have been ignored")
        apply = produce_trampoline_autograd_apply(self.fn_cls)
        return wrap_fx_proxy(
            tx, tx.output.create_proxy("call_function", apply, *proxy_args_kwargs(args, kwargs))
        )
    result = original(self, tx, args, kwargs)  # may break the graph, which leaves the call to eager
    if is_inlined or _active_transforms().count("Grad") > 1:
        log.warning(
            "compat: this torch ignores %s.backward under a compiled torch.func transform, so the gradient "
            "may be wrong. function_under_func_grad mends only a Function that runs under the transform in "
            "eager, takes tensors and constants, and reads no other Python state. Make it one, or pass the "
            "class to torch.compiler.allow_in_graph",
            self.fn_cls.__name__,
        )
    return result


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
    name="function_under_func_grad",
    summary="Compiled torch.func.grad or vmap ignores the backward of an autograd.Function",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/193279",
    edits=(Wrap("torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply", _keep_custom_backward),),
    probe=Probe(_probe, [[1.0, 1.0], [1.0, 1.0]]),
    changes_compiled_code=True,
)
