"""The autocast state that a compiled graph depends on."""

import torch

# Torch lists these itself only from 2.9. "privateuseone" stays valid when that backend is renamed.
_DEVICES = tuple(
    filter(
        torch.amp.is_autocast_available,
        ("cpu", "cuda", "xpu", "mps", "hpu", "xla", "ipu", "mtia", "maia", "privateuseone"),
    )
)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """The dtype for each device type that has autocast on."""
    return {
        device: torch.get_autocast_dtype(device) for device in _DEVICES if torch.is_autocast_enabled(device)
    }
