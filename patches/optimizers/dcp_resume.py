"""A resume through `torch.distributed.checkpoint` loses optimizer state, or raises for an unused parameter.

The errors are "Missing key in checkpoint state_dict" and "Missing optimizer state". Torch loads only the
state that the new optimizer has entries for, and it guesses those: none if any `.grad` exists, and otherwise
one for each trainable parameter.

We mend three cases, in the nested and the flattened layout, and with `full_state_dict`, `cpu_offload` and
`broadcast_from_rank0`:

- If a `.grad` exists before the load, as after a warm-up pass, torch loads no state. We load it, and keep the
  gradients.
- If a parameter with saved state is [frozen now](https://github.com/pytorch/pytorch/issues/192202), or has no
  entry in an optimizer that has stepped, torch drops its state. We load it, with the memory that takes.
- If a trainable parameter never had a gradient before the save, the load raises. We have the save add
  starting values, so that stock torch can load it too. They take memory only while the state dict lives.

A checkpoint that lacks the state of a trainable parameter may have lost it, so it is still refused. That
includes a checkpoint with an unused parameter from stock torch, or from an optimizer that has no starting
values: Rprop, ASGD, SGD with dampening and those of other libraries. To have that parameter start afresh,
pass `strict=False` to both calls:

```py
options = StateDictOptions(strict=False)
state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
dcp.load(state, checkpoint_id=folder)
set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
```

A read or a save takes no step that stock torch does not take. If a `.grad` exists, an optimizer without
starting values takes torch's dummy step during the load, with a temporary copy of its weights.

Some state cannot be loaded, because nothing shows how it is sharded. That is the state of a frozen DTensor
parameter if it has another shape, as Adafactor's does. Under FSDP1 it is that of a frozen parameter, and that
of an optimizer without starting values if a `.grad` exists. The step that would update such a parameter
without its state raises, unless you loaded with `strict=False`.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

_PACKAGE = "torch.distributed.checkpoint"


def _get_complete_state(original: Callable[..., Any], model: Any, optimizers: Any, info: Any) -> Any:
    from compat.patches.optimizers._readings import read_complete_state

    if not info.handle_optim:
        return original(model, optimizers, info)
    return read_complete_state(lambda: original(model, optimizers, info), optimizers, info)


def _load(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from compat.patches.optimizers._checkpoint_template import loading

    with loading(state_dict):
        return original(state_dict, *args, **kwargs)


def _fit_to_checkpoint(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from compat.patches.optimizers._checkpoint_template import fit_to_checkpoint

    given = dict(zip(("state_dict", "metadata"), args, strict=False), **kwargs)
    if given.get("metadata") is not None and self.flatten_state_dict:
        fit_to_checkpoint(given["state_dict"], given["metadata"], self)
    original(self, *args, **kwargs)


def _name_the_way_out(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    from compat.patches.optimizers._lost_state import START_AFRESH, is_about_optimizer_state

    try:
        return original(state_dict, *args, **kwargs)
    except RuntimeError as error:
        if is_about_optimizer_state(str(error), state_dict):
            error.args = (f"{error} {START_AFRESH}",)
        raise


def _set_on_every_rank(
    original: Callable[..., None], model: Any, optimizers: Any, state_dict: Any, info: Any
) -> None:
    from compat.patches.optimizers._saved_entries import outline_from_rank0

    if info.handle_optim and info.broadcast_from_rank0 and not info.fsdp_modules:
        state_dict = outline_from_rank0(state_dict)
    original(model, optimizers, state_dict, info)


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
        Wrap(f"{_PACKAGE}.state_dict:_get_optim_state_dict", _get_complete_state),
        Wrap(f"{_PACKAGE}.state_dict:_load_optim_state_dict", _set_on_every_rank),
        Wrap(f"{_PACKAGE}.state_dict:_split_optim_state_dict", _split),
        Wrap(f"{_PACKAGE}.state_dict:_unflatten_optim_state_dict", _unflatten),
        Wrap(
            f"{_PACKAGE}.default_planner:DefaultLoadPlanner.set_up_planner",
            _fit_to_checkpoint,
            same_parameters=True,
        ),
        Wrap(
            f"{_PACKAGE}.default_planner:create_default_local_load_plan",
            _name_the_way_out,
            same_parameters=True,
        ),
        # In place, since the package imports it by name.
        Wrap(f"{_PACKAGE}.state_dict_loader:load", _load, in_place=True),
    ),
    probe=Probe(_probe, [1.0, 0.0]),
)
