"""Inside one autocast block, a model goes on with its old weights after an optimizer's step or a load.

Autocast keeps each weight's cast until the outermost block ends, and does not see writes to the weight. We
drop the casts after a step, a load or an update of an average inside a block. The cache stays on. From
then on, a selective checkpoint recomputes each cast, whatever its policy says.

A write by hand, such as `weight.data -= step`, is not seen: call `torch.clear_autocast_cache()` after it.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.compiler import _cached_casts

# Torch breaks the graph around each step in any case.
_drop_casts_outside_the_graph = torch._disable_dynamo(_cached_casts.drop)


def _after_step(original: Callable[..., None], self: Any) -> None:
    original(self)
    if not torch.compiler.is_dynamo_compiling():
        _cached_casts.drop()
    elif torch._C._is_any_autocast_enabled():
        _drop_casts_outside_the_graph()


def _probe() -> list[float]:
    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer, seen = torch.optim.SGD(layer.parameters(), lr=0.5), []
    with torch.autocast("cpu", torch.bfloat16):
        for weight in (1.0, 3.0):
            layer.load_state_dict({"weight": torch.tensor([[weight]])})
            for _ in range(2):
                optimizer.zero_grad()
                (result := layer(torch.ones(1, 1))).backward()
                seen.append(result.item())
            optimizer.step()
            seen.append(layer(torch.ones(1, 1)).item())
    return seen


_WRITERS = (
    "torch.nn.modules.module:Module.load_state_dict",
    "torch.optim.swa_utils:AveragedModel.update_parameters",
    # It calls the model again in the middle of a step.
    "torch.optim.lbfgs:LBFGS._add_grad",
    "torch.optim.lbfgs:LBFGS._set_param",
)

PATCH = Patch(
    name="autocast_stale_weights",
    summary="Inside one autocast block, updated or loaded weights are not seen",
    range=">=2.6",
    upstream="https://github.com/X-GenGroup/Flow-Factory/pull/186",
    edits=(
        Wrap("torch.optim.optimizer:Optimizer._optimizer_step_code", _after_step),
        *(Wrap(target, _cached_casts.drop_after, same_parameters=True) for target in _WRITERS),
        Wrap(
            "torch.nn.utils.convert_parameters:vector_to_parameters", _cached_casts.drop_after, in_place=True
        ),
    ),
    on_revert=_cached_casts.revert,
    probe=Probe(_probe, [1.0, 1.0, 0.5, 3.0, 3.0, 2.5]),
)
