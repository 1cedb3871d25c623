"""Versioned patches for torch's private parts: `import compat; compat.apply_all()`."""

from compat import patches as _patches
from compat._engine.declaration import Patch, Probe, Provide, Splice, Wrap
from compat._engine.errors import CannotProbe, Mismatch, PatchError
from compat._engine.probes import check_probe
from compat._engine.ranks import check_ranks
from compat._engine.registry import applied, apply, apply_all, register, revert, revert_all, status
from compat._engine.report import PatchStatus, Report, State
from compat._engine.versions import __version__, torch_matches
from compat.autograd import compiled_autograd_enabled

__all__ = [
    "CannotProbe",
    "Mismatch",
    "Patch",
    "PatchError",
    "PatchStatus",
    "Probe",
    "Provide",
    "Report",
    "Splice",
    "State",
    "Wrap",
    "__version__",
    "applied",
    "apply",
    "apply_all",
    "check_probe",
    "check_ranks",
    "compiled_autograd_enabled",
    "register",
    "revert",
    "revert_all",
    "status",
    "torch_matches",
]

_patches.register_all()
