"""No gradient passes through a functional collective, and under `torch.compile` `wait_tensor` gives zero.

Before 2.11, `all_reduce` and the other plain functional collectives have no backward. A traced `wait_tensor`
also loses the gradient of an `_autograd` collective.

We have the traced wait pass its gradient on, as it does in eager. We add no backward to the plain
collectives: some jobs stop a gradient this way on purpose, and it would be a new collective that every rank
must join. Use `torch.distributed.nn.functional`, or an `_autograd` variant.

- In eager code, we warn when a gradient reaches such a collective. If the optimizer of the parameters behind
  it then steps with no gradient at all, and no closure, we raise. If any of its parameters has a gradient we
  do not, since a job that trains only those on purpose makes exactly the same calls.
- In compiled code the graph ends at the collective, so nothing shows that a gradient was meant to pass.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import unmended, what_mattered

_MODULE = "torch.distributed._functional_collectives"


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> Any:
        return torch.ops._c10d_functional.wait_tensor(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _is_traced() -> bool:
    return torch.distributed._functional_collectives._are_we_tracing()


def _pass_gradient(original: Callable[..., Any], tensor: Any) -> Any:
    if tensor.requires_grad and torch.is_grad_enabled() and _is_traced():
        return _Wait.apply(tensor)
    return original(tensor)


def _report_lost_gradient(node: Any, gradient: Any) -> None:
    from compat.patches.dtensor._lost_gradients import note_lost_gradient

    note_lost_gradient(node)
    unmended(
        "collective_gradients",
        "a gradient reached the result of a functional collective, and goes no further on this torch. "
        "Use torch.distributed.nn.functional or an _autograd variant, or detach the input if that is meant",
    )


def _watch_for_gradient(original: Callable[..., Any], self: Any) -> Any:
    if not (self.requires_grad and torch.is_grad_enabled()):
        return original(self)
    if _is_traced():
        return torch.ops._c10d_functional.wait_tensor(self)  # as in stock, where the graph ends here
    result = original(self)
    result.register_hook(functools.partial(_report_lost_gradient, self.grad_fn))
    return result


def _stop_watching() -> None:
    if helper := sys.modules.get("compat.patches.dtensor._lost_gradients"):
        helper.forget()


def _probe() -> list[Any]:
    from torch.distributed import _functional_collectives as collectives

    group: Any = torch.distributed.group.WORLD

    def gather(x: torch.Tensor) -> Any:
        return collectives.wait_tensor(collectives.all_gather_tensor_autograd(3 * x, 0, group))

    x, y = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    torch.compile(gather, backend="aot_eager")(x).sum().backward()
    collectives.all_reduce(3 * y, "sum", group).sum().backward()
    return [x.grad, "passed or reported" if y.grad or what_mattered("collective_gradients") else "lost"]


PATCH = Patch(
    name="collective_gradients",
    summary="Functional collectives, and a compiled wait_tensor, silently pass no gradient",
    range=">=2.6,<2.11",
    upstream="https://github.com/pytorch/pytorch/issues/152127",
    edits=(
        Wrap(f"{_MODULE}:wait_tensor", _pass_gradient, in_place=True),
        Wrap(f"{_MODULE}:_maybe_wrap_tensor", _watch_for_gradient, in_place=True),
    ),
    on_revert=_stop_watching,
    probe=Probe(_probe, [[3.0], "passed or reported"], ranks=1),
    changes_compiled_code=True,
)
