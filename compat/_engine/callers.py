"""Whether the job made the call that is running, or torch itself."""

import sys
from types import FrameType

from compat._engine.splice import is_spliced

# These only pass calls on.
_GO_BETWEENS = (
    "compat._engine.",
    "compat.patches.",
    "contextlib",
    "typing_extensions",
    "torch.utils._contextlib",
)


def is_called_by_torch(*go_betweens: str) -> bool:
    """Our own packages count as torch, as they are written for every release."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not (module.startswith((*_GO_BETWEENS, *go_betweens)) or is_spliced(frame.f_code)):
            return module.partition(".")[0] in ("torch", "compat")
        frame = frame.f_back
    return False
