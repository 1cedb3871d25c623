"""Inside one autocast block, a model goes on with its old weights after `torch.distributed.checkpoint.load`.

That call writes to the weights in place, so a job may leave out `load_state_dict`. We drop autocast's casts
after it, as `autocast_stale_weights` does after other loads.
"""

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.compiler import _cached_casts


def _probe() -> float:
    import tempfile

    from torch.distributed import checkpoint

    layer = torch.nn.Linear(1, 1, bias=False)
    with tempfile.TemporaryDirectory() as folder, torch.autocast("cpu", torch.bfloat16):
        checkpoint.save({"weight": torch.full((1, 1), 3.0)}, checkpoint_id=folder)
        layer.load_state_dict({"weight": torch.ones(1, 1)})
        layer(torch.ones(1, 1))
        checkpoint.load(layer.state_dict(), checkpoint_id=folder)
        return float(layer(torch.ones(1, 1)).item())


PATCH = Patch(
    name="autocast_dcp_load",
    summary="Inside one autocast block, weights from a distributed checkpoint are not seen",
    range=">=2.6",
    edits=(
        Wrap("torch.distributed.checkpoint.state_dict_loader:_load_state_dict", _cached_casts.drop_after),
    ),
    on_revert=_cached_casts.revert,
    probe=Probe(_probe, 3.0),
)
