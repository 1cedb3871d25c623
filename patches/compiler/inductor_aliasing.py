"""Under Inductor, updating a result changes an input, a copy holds later values, or gradients are wrong.

Two of Inductor's passes remove ops that change no value, so that tensors share memory which have their own in
eager:

- `return x / 1.0`, `x * ones` or `x + zeros` returns `x` itself, or one tensor for two results.
- `return x.exp().clone().view(-1)` returns the value that was saved for the backward.
- `previous[:] = weight[:]`, followed by `weight.sub_(...)`, copies the updated weight
  ([report](https://github.com/pytorch/pytorch/issues/198131)).
- Up to 2.14, `queue[1:] = queue[:-1].clone()` and `x[order] = x.clone()` lose the clone and repeat a row.

Some releases also take the result of a scatter into a broadcast tensor to be broadcast too. Before a `sum`,
all rows then get one gradient ([report](https://github.com/pytorch/pytorch/issues/180164)). That holds for
`slice_scatter` and `select_scatter` up to 2.11, and for `diagonal_scatter` up to 2.13.

We let the passes run, and put back just the copies that are needed. We give a scatter's result dense strides,
as eager does.

- A result that your code clones has its own memory, as in eager, even if you never update it: that is not
  known when it is returned. The peak may exceed stock torch's by that copy.
- The patch cannot tell when a scatter mattered, and logs nothing for it.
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
