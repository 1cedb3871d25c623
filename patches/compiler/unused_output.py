"""A compiled result that the loss does not use makes gradients NaN, or gives an unused head weight decay.

Torch runs the backward of every compiled result that needs a gradient, on zeros if the loss does not use it.
For a logged `sqrt` at zero, zero times the infinite derivative is NaN. Parameters that only such a result
uses get zeros instead of `None`, so weight decay and momentum move them.

We give those parameters `None`, as eager does. Where the zeros could meet an infinity on the way to another
gradient, a second backward runs, which masks them. It is compiled when first needed, and under Inductor it
may round differently. If it fails to compile, a warning tells you to detach the result. Every other call runs
torch's own backward.

A parameter still gets zeros where something waits for its gradient, or where zeros need not stay zeros:

- in a job with several ranks, unless DDP reduces it, or FSDP2 with `fsdp_experts_by_rank`: ZeRO, a pipeline
  or your own all-reduce may count on those zeros;
- in a job with a DDP model that has `static_graph=True`;
- behind a hook on a computed tensor, a module or an autograd node, as under FSDP1 and Megatron;
- under hooks that count their calls, as DeepSpeed's and `register_multi_grad_hook`'s do;
- behind a collective, a custom op or `torch.cond`, which may bring in another gradient.
"""

import ast
import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Splice, Wrap
from compat._engine.errors import Mismatch

_AOT = "torch._functorch._aot_autograd"


@dataclasses.dataclass
class _Compilation:
    facts: Any
    function: Any = None


_compilation: contextvars.ContextVar[_Compilation | None] = contextvars.ContextVar("graph", default=None)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from compat.patches.compiler._unused_outputs import BackwardFacts, UnusedOutputs

    compiler, facts = kwargs["bw_compiler"], BackwardFacts()

    def read_and_compile(module: Any, examples: Any) -> Any:
        facts.read(module, examples)
        return compiler(module, examples)

    token = _compilation.set(compilation := _Compilation(facts))
    try:
        compiled = original(*args, **kwargs | {"bw_compiler": read_and_compile})
    finally:
        _compilation.reset(token)
    if compilation.function and (known := getattr(compilation.function.metadata, "compat_backward", None)):
        UnusedOutputs(compilation.function, known, compiler)
    return compiled


def _travel_with_metadata(original: Callable[..., None], self: Any) -> None:
    """Torch calls this before it puts the metadata into its disk cache."""
    original(self)
    if compilation := _compilation.get():
        self.compat_backward = compilation.facts


def _note_function(
    original: Callable[..., Any], self: Any, compiled_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.trace_joint and (compilation := _compilation.get()):
        compilation.function = compiled_fn.__self__
    return original(self, compiled_fn, *args, **kwargs)


def _inline(
    original: Callable[..., Any],
    self: Any,
    pinputs: Any,
    psaved_tensors: Any,
    saved_tensors: Any,
    pctx: Any,
    ctx: Any,
    *rest: Any,
) -> Any:
    def copy_backward() -> Any:
        return original(self, pinputs, psaved_tensors, saved_tensors, pctx, ctx, *rest)

    ours = getattr(ctx._forward_cls, "unused_outputs", None)
    return ours.inline(ctx, pinputs, copy_backward) if ours else copy_backward()


def _mark_hooked_nodes(tree: ast.FunctionDef, hook: str) -> None:
    """Such a hook must not get `None`, and Python cannot see it from the node."""
    call = "self.grad_fn._register_hook_dict(self)"
    found = [
        node for node in ast.walk(tree) if isinstance(node, ast.If) and ast.unparse(node.body[0]) == call
    ]
    if len(found) != 1:
        raise Mismatch(f"one {call}", str(len(found)))
    found[0].body += ast.parse("self.grad_fn.metadata['compat_has_tensor_hook'] = True").body


def _loss_size_and_head(weight: torch.Tensor, head: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return (weight - 1).square().sum(), weight.square().mean().sqrt(), weight * head


def _probe() -> list[torch.Tensor | None]:
    weight, head = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    torch.compile(_loss_size_and_head, backend="aot_eager")(weight, head)[0].backward()
    return [weight.grad, head.grad]


PATCH = Patch(
    name="unused_output",
    summary="An unused output of compiled code gives NaN gradients, or zeros instead of None",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/186355",
    edits=(
        Wrap("torch._dynamo.backends.common:aot_module_simplified", _compile),
        Splice("torch._tensor:Tensor.register_hook", _mark_hooked_nodes),
        Wrap(f"{_AOT}.schemas:ViewAndMutationMeta.make_runtime_safe", _travel_with_metadata),
        Wrap(f"{_AOT}.runtime_wrappers:RuntimeWrapper.post_compile", _note_function),
        Wrap(
            "torch._dynamo.compiled_autograd:AutogradCompilerInstance.proxy_call_aot_backward",
            _inline,
            range=">=2.7",
        ),
    ),
    probe=Probe(_probe, [[-2.0, -2.0], None]),
    changes_compiled_code=True,
)
