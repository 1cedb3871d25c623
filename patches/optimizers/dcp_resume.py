"""A resume through `torch.distributed.checkpoint` loses optimizer state, or raises "Missing key".

The state that gets loaded is whatever the new optimizer has entries for, and torch makes those by guessing:
none if any `.grad` exists, and otherwise one for each trainable parameter. So a warm-up pass before the
resume loses all of it, a parameter that was frozen since loses its own, and one that never had a gradient
raises.

We make the entries despite gradients, and then let the checkpoint say which parameters have state. When
saving, we add starting values for trainable parameters that have none, so that stock torch can load the
result.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_PACKAGE = "torch.distributed.checkpoint"


def _init_despite_gradients(original: Callable[..., None], optim: Any) -> None:
    from compat.patches.optimizers._optimizer_entries import init_despite_gradients

    init_despite_gradients(optim, original)


def _get_complete_state(original: Callable[..., Any], model: Any, optimizers: Any, info: Any) -> Any:
    from compat.patches.optimizers._checkpoint_template import remember_parameters
    from compat.patches.optimizers._optimizer_entries import starting_entries

    if not info.handle_optim or info.fsdp_modules:  # FSDP1 has state dicts of its own
        return original(model, optimizers, info)
    remember_parameters(optimizers, info)
    with starting_entries(optimizers):
        return original(model, optimizers, info)


def _fit_to_checkpoint(
    original: Callable[..., None], self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
) -> None:
    from compat.patches.optimizers._checkpoint_template import fit_to_checkpoint

    if metadata is not None and self.flatten_state_dict:
        fit_to_checkpoint(state_dict, metadata.state_dict_metadata, may_drop=not self.allow_partial_load)
    original(self, state_dict, metadata, *args, **kwargs)


def _split(original: Callable[..., Any], model: Any, optim: Any, optim_state_dict: Any, info: Any) -> Any:
    from compat.patches.optimizers._saved_entries import split_nested

    return split_nested(lambda saved: original(model, optim, saved, info), optim, optim_state_dict, info)


def _unflatten(original: Callable[..., Any], optim: Any, state_dict: Any, info: Any) -> Any:
    from compat.patches.optimizers._saved_entries import split_flat

    return split_flat(lambda saved: original(optim, saved, info), optim, state_dict, info)


def _probe() -> list[float]:
    import tempfile

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    saved, resumed = (torch.nn.Linear(1, 1) for _ in range(2))
    old, new = (torch.optim.Adam(model.parameters()) for model in (saved, resumed))
    for model in (saved, resumed):
        model.weight.sum().backward()  # the bias gets no gradient
    old.step()
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"optimizer": get_optimizer_state_dict(saved, old)}, checkpoint_id=folder)
        state = {"optimizer": get_optimizer_state_dict(resumed, new)}
        dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(resumed, new, state["optimizer"])
    return [float(new.state[parameter].get("step", 0)) for parameter in resumed.parameters()]


PATCH = Patch(
    name="dcp_resume",
    summary="A distributed checkpoint loses optimizer state on resume, or raises for an unused parameter",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/140898",
    edits=(
        Wrap(f"{_PACKAGE}.state_dict:_init_optim_state", _init_despite_gradients, in_place=True),
        Wrap(f"{_PACKAGE}.state_dict:_get_optim_state_dict", _get_complete_state),
        Wrap(f"{_PACKAGE}.state_dict:_split_optim_state_dict", _split),
        Wrap(f"{_PACKAGE}.state_dict:_unflatten_optim_state_dict", _unflatten),
        Wrap(f"{_PACKAGE}.default_planner:DefaultLoadPlanner.set_up_planner", _fit_to_checkpoint),
    ),
    probe=Probe(_probe, [1.0, 0.0]),
)
