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


def counts_as_torch(module: str) -> bool:
    """Our own packages do, as they are written for every release."""
    return module.partition(".")[0] in ("torch", "compat")


def is_called_by_torch(*go_betweens: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not (module.startswith((*_GO_BETWEENS, *go_betweens)) or is_spliced(frame.f_code)):
            return counts_as_torch(module)
        frame = frame.f_back
    return False
