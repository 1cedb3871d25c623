"""A value on a bound of `clamp` has no gradient, so a gate that starts at zero never trains.

Up to 2.13 the input got the whole gradient at a tie, in `clamp`, `clamp_min`, `clamp_max`, `fmax` and `fmin`.
Now it gets none against a number, and half against a tensor. We give it the whole gradient again, also in
losses that are made of these, such as `margin_ranking_loss`. Away from ties, the gradients are today's.

In eager code each such call takes some microseconds longer, with or without gradients. One in place
with gradients briefly takes another copy of its input.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from compat._engine.declaration import AutogradKernel, Call, Change, Patch, Probe

Function = Callable[..., Any]
# Dynamo's graphs enter forward mode without setting `_current_level`. After one, any call may have a tangent.
_has_traced_forward_mode = False


def _is_differentiated(*operands: Any) -> bool:
    global _has_traced_forward_mode
    if forward_ad._current_level >= 0:
        _has_traced_forward_mode |= torch._guards.TracingContext.try_get() is not None
        return True
    is_recorded = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands)
    return is_recorded or _has_traced_forward_mode


def _choose(name: str, original: Any, *operands: Any) -> Any:
    if not _is_differentiated(*operands):
        return original(*operands)
    from compat.patches.old_behaviour import _ties

    return _ties.choose(getattr(_ties, f"in_{name}"), original.below_autograd, *operands)


def _clamp_in_place(name: str, original: Function, x: Tensor, *bounds: Any) -> Any:
    if not (x.is_floating_point() and _is_differentiated(x, *bounds)):
        return original(x, *bounds)
    # The backward needs the values that are about to be overwritten.
    return x.copy_(getattr(torch, name)(x.clone(), *bounds))


def _clamp_each(method: str, original: Function, tensors: list[Tensor], bounds: Any) -> Any:
    each_bound = bounds if isinstance(bounds, list) else [bounds] * len(tensors)
    if len(each_bound) != len(tensors) or not tensors or not _is_differentiated(*tensors, *each_bound):
        return original(tensors, bounds)
    results = [getattr(x, method)(bound) for x, bound in zip(tensors, each_bound, strict=True)]
    return None if method.endswith("_") else results


def _probe() -> list[Any]:
    x = torch.zeros(3, requires_grad=True)
    (x[0].clamp(0, 1) + x[1].clamp_min(torch.zeros(())) + x[2].fmax(torch.zeros(()))).backward()
    return [x.grad]


_CLAMPS = ("clamp", "clamp_min", "clamp_max")
_ONE_SIDED = [name + end for name in _CLAMPS[1:] for end in ("", "_")]
_WRAPPERS: dict[str, Function] = {
    **{
        f"{name}.{bound}": functools.partial(_choose, name)
        for name in _CLAMPS
        for bound in ("default", "Tensor")
    },
    **{
        f"{name}_.{bound}": functools.partial(_clamp_in_place, name)
        for name in _CLAMPS
        for bound in ("default", "Tensor")
    },
    **{
        f"_foreach_{name}.{bound}": functools.partial(_clamp_each, name)
        for name in _ONE_SIDED
        for bound in ("Scalar", "ScalarList", "List")
    },
    "fmax.default": functools.partial(_choose, "fmax"),
    "fmin.default": functools.partial(_choose, "fmin"),
}
_FUNCTIONS = (
    "torch.clamp*",
    "torch.clip",
    "torch.clip_",
    "torch.fmax",
    "torch.fmin",
    "torch._foreach_clamp*",
)
_METHODS = (".clamp", ".clamp_", ".clip_", *(f".{name}" for name in _ONE_SIDED), ".fmax", ".fmin")
_LOSSES = tuple(
    f"torch.nn.*{name}*[lL]oss" for name in ("[mM]argin*[rR]anking", "[eE]mbedding", "[tT]riplet")
)

PATCH = Patch(
    name="clamp_ties",
    summary="At a tie, clamp, fmax and fmin give their input half of the gradient, or none",
    range=">=2.14",
    upstream="https://github.com/pytorch/pytorch/pull/191142",
    change=Change(
        "2.14",
        (
            Call((*_FUNCTIONS, *_METHODS, *_LOSSES), as_value=True),
            Call((".clip",), beside=("torch",)),
        ),
    ),
    edits=tuple(AutogradKernel(f"torch:aten.{name}", wrapper) for name, wrapper in _WRAPPERS.items()),
    changes_compiled_code=True,
    probe=Probe(_probe, [[1.0, 1.0, 1.0]]),
)
