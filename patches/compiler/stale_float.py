"""A Python float that changes between compiled calls, such as a scheduled weight, sticks at its second value.

It happens to a float that both scales a tensor and sets an op's parameter, such as `label_smoothing`, `eps`
or a bound of `clamp`. Dynamo passes a changing float as a tensor. Where an op needs a number, the trace takes
the current one and notes that in a guard. AOTAutograd's disk cache keeps no guards on floats, so it serves
that graph for every value. On 2.6 that cache is off unless you switch it on.

We add the guards on floats to the cache's key, so each value gets its own graph, as with the cache off. A
graph that gains more of them after its key was made is not stored there; Inductor's own cache still holds its
kernels.

A float that changes in every step therefore soon reaches Dynamo's recompile limit. Torch then warns and runs
the function in eager, or raises under `fullgraph=True`. Pass a tensor where the op takes one, or change the
value in a few stages.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_MODULE = "torch._functorch._aot_autograd.autograd_cache"


def _add_float_guards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from compat.patches.compiler._float_guards import key_with_assumptions

    key, debug_lines = original(*args, **kwargs)
    return key_with_assumptions(key), debug_lines


def _save_unless_specialized(original: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
    from compat.patches.compiler._float_guards import key_tells_all

    if key_tells_all(key):
        original(key, *args, **kwargs)


def _stretch(x: torch.Tensor, factor: float) -> torch.Tensor:
    return torch.nn.functional.interpolate(x * factor, scale_factor=factor + 1)


def _probe() -> list[int]:
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config

    # With an empty batch and no vector-unit check, Inductor has no C++ to build.
    with functorch_config.patch(enable_autograd_cache=True), inductor_config.patch({"cpp.vec_isa_ok": False}):
        compiled = torch.compile(_stretch)
        return [compiled(torch.ones(0, 1, 2), factor).shape[-1] for factor in (2.0, 3.0, 4.0)]


PATCH = Patch(
    name="stale_float",
    summary="A Python float that changes between compiled calls sticks at its second value",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/197889",
    edits=(
        Wrap(f"{_MODULE}:autograd_cache_key", _add_float_guards),
        Wrap(f"{_MODULE}:AOTAutogradCache.save", _save_unless_specialized),
    ),
    probe=Probe(_probe, [6, 8, 10]),
    changes_compiled_code=True,
)
