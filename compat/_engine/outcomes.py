"""Which patches have changed an outcome in this process."""

import logging

import torch

log = logging.getLogger("compat")

_first_by_patch: dict[str, str] = {}
_unmended_by_patch: dict[str, str] = {}


def mattered(patch_name: str, what: str) -> None:
    """Note that stock torch would have done something else here. `what` says what, as one clause.

    Only a patch's first call is logged and kept, so later ones cost one lookup.
    """
    # In code that Dynamo traces, the lookup would become a guard and the log a graph break.
    if torch.compiler.is_dynamo_compiling() or patch_name in _first_by_patch:
        return
    _first_by_patch[patch_name] = what
    log.warning("compat: %s mattered in this job: %s", patch_name, what)


def unmended(patch_name: str, what: str) -> None:
    """The same for a fault that the patch sees and cannot safely mend. `what` also says what to do."""
    if torch.compiler.is_dynamo_compiling() or patch_name in _unmended_by_patch:
        return
    _unmended_by_patch[patch_name] = f"not mended: {what}"
    log.warning("compat: %s cannot mend this: %s", patch_name, what)


def what_mattered(patch_name: str) -> str:
    return _unmended_by_patch.get(patch_name) or _first_by_patch.get(patch_name, "")


def forget() -> None:
    _first_by_patch.clear()
    _unmended_by_patch.clear()
