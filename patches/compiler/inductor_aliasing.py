"""Inductor shares memory between tensors that have their own in eager.

Two passes remove ops that change no value, such as `x / 1.0` and `clone()`. A result may then be the input
itself, another result or a value saved for the backward, so that an update in place changes both. And
`previous.copy_(weight)` may read `weight` only after the graph has updated it, or
`queue[1:] = queue[:-1].clone()` rows that it has just written. We let the passes run, and put back just the
copies that were needed.

Some releases also take the result of a scatter into a broadcast tensor to be broadcast too, so that all its
rows are one. The gradient of a `sum` is such a tensor. We give that result dense strides, as eager does.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

_NAME = "inductor_aliasing"
_PASSES = "torch._inductor.fx_passes"


def _keep_needed_copies(original: Callable[..., None], graph_or_module: Any, /, *rest: Any) -> None:
    from compat.patches.compiler._lost_copies import Aliasing, copy_before_overwriting, copy_before_shifting

    graph = getattr(graph_or_module, "graph", graph_or_module)
    before = Aliasing(graph)
    original(graph_or_module, *rest)
    if before.separate_results():
        mattered(_NAME, "a compiled result would have shared memory with an input or another result")
    if copy_before_overwriting(graph):
        mattered(_NAME, "a compiled copy would have been taken after its source had changed")
    if torch_matches("<2.15"):
        copy_before_shifting(graph)


def _after_removing_arithmetic(original: Callable[..., None], gm: Any, zeros: Any, ones: Any) -> None:
    _keep_needed_copies(original, gm, zeros, ones)


def _after_removing_copies(original: Callable[..., None], graph: Any) -> None:
    _keep_needed_copies(original, graph)


def _after_partitioning(original: Callable[..., Any], joint_module: Any, *args: Any, **kwargs: Any) -> Any:
    from compat.patches.compiler._lost_copies import separate_from_saved

    forward, backward = original(joint_module, *args, **kwargs)
    if separate_from_saved(joint_module.graph, forward.graph, kwargs["num_fwd_outputs"]):
        forward.recompile()
    return forward, backward


def _scatter_into_dense(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    target, *rest = args
    steps = zip(target.shape, target.stride(), strict=True)
    if any(statically_known_true(step == 0) and not statically_known_true(size <= 1) for size, step in steps):
        target = target.clone()
    return original(target, *rest, **kwargs)


def _forget_strides() -> None:
    from torch._subclasses.fake_tensor import FakeTensorMode

    FakeTensorMode.cache_clear()


def _scale(x: torch.Tensor) -> torch.Tensor:
    return x * torch.ones_like(x)


def _probe() -> torch.Tensor:
    from compat.patches.compiler._inductor_probe import require_compiler

    require_compiler()
    x = torch.ones(2)
    torch.compile(_scale)(x).zero_()
    return x


PATCH = Patch(
    name=_NAME,
    summary="Inductor returns an input instead of a copy, copies too late, or scatters into shared rows",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/197893",
    edits=(
        Wrap(f"{_PASSES}.joint_graph:remove_no_ops", _after_removing_arithmetic),
        Wrap(f"{_PASSES}.post_grad:remove_noop_ops", _after_removing_copies),
        Wrap("torch._functorch.partitioners:_extract_fwd_bwd_modules", _after_partitioning),
        Wrap(
            "torch._meta_registrations:meta_slice_scatter", _scatter_into_dense, in_place=True, range="<2.12"
        ),
        Wrap(
            "torch._meta_registrations:meta_select_scatter", _scatter_into_dense, in_place=True, range="<2.12"
        ),
        Wrap("torch._refs:diagonal_scatter", _scatter_into_dense, in_place=True, range="<2.14"),
    ),
    on_apply=_forget_strides,
    on_revert=_forget_strides,
    probe=Probe(_probe, [1.0, 1.0]),
    changes_compiled_code=True,
)
