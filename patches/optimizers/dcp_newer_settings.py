"""A distributed checkpoint from an older torch raises "Missing key", for a setting that it did not yet have.

`dcp.load` asks for every key of today's optimizer or scheduler, such as AdamW's `decoupled_weight_decay`.
We leave such a setting as the job's constructor made it. Any other missing key still raises.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap

# Each setting that torch has added since 2.6, and an older one of the same owner. `nox -s drift` finds them.
NEWER_SETTINGS = {
    "decoupled_weight_decay": "amsgrad",
    "maximize": "history_size",
    "_is_initial": "base_lrs",
    "_anneal_strategy": "anneal_epochs",
}


def _is_newer(key: str, saved: Any) -> bool:
    name = key.rpartition(".")[2]
    if key in saved or name not in NEWER_SETTINGS:
        return False
    older = key.removesuffix(name) + NEWER_SETTINGS[name]
    return older in saved or f"{older}.0" in saved  # a list of tensors is saved by entry


def _plan(original: Callable[..., Any], state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    saved = metadata.state_dict_metadata
    wanted = {key: value for key, value in state_dict.items() if not _is_newer(str(key), saved)}
    return original(wanted, metadata, *args, **kwargs)


def _probe() -> float:
    import tempfile

    import torch.distributed.checkpoint as dcp

    saved, resumed = (torch.optim.AdamW([torch.ones(1)], lr=rate).state_dict() for rate in (0.5, 1.0))
    saved["param_groups"][0].pop("decoupled_weight_decay", None)
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(saved, checkpoint_id=folder)
        try:
            dcp.load(resumed, checkpoint_id=folder)
        except dcp.CheckpointException as error:  # it is no `Exception`
            raise RuntimeError(error.failures[0][0]) from None
    return float(resumed["param_groups"][0]["lr"])


PATCH = Patch(
    name="dcp_newer_settings",
    summary="A distributed checkpoint from an older torch lacks a newer setting of an optimizer or scheduler",
    range=">=2.7",
    edits=(
        Wrap(
            "torch.distributed.checkpoint.default_planner:create_default_local_load_plan",
            _plan,
            same_parameters=True,
        ),
    ),
    probe=Probe(_probe, 0.5),
)
