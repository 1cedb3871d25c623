"""`AttributeError: module 'torch.jit' has no attribute 'script'`, and likewise for eleven more.

Torch 2.16 stopped exporting them, and kept them in private modules for its own use. We bind those very
objects to their old names: `script` and `interface` read their caller's frame, so a wrapper would break them.
"""

import io
import sys
from dataclasses import dataclass
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Provide

_HOMES = {
    "fork": "_async",
    "freeze": "_freeze",
    "interface": "_script",
    "load": "_serialization",
    "optimize_for_inference": "_freeze",
    "save": "_serialization",
    "script": "_script",
    "script_method": "_script",
    "set_fusion_strategy": "_fuser",
    "trace": "_trace",
    "trace_module": "_trace",
    "wait": "_async",
}
# `from torch.jit import *` never gave this one.
_STARRED = [name for name in _HOMES if name != "script_method"]


@dataclass(frozen=True)
class _Fetch:
    name: str

    def __call__(self) -> Any:
        return getattr(sys.modules[f"torch.jit.{_HOMES[self.name]}"], self.name)


def _export() -> None:
    torch.jit.__all__.extend(_STARRED)


def _unexport() -> None:
    for name in _STARRED:
        torch.jit.__all__.remove(name)


def _probe() -> list[Any]:
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(torch.nn.ReLU()), file)
    file.seek(0)
    return [torch.jit.load(file)(torch.tensor([-1.0, 2.0])), all(hasattr(torch.jit, name) for name in _HOMES)]


PATCH = Patch(
    name="jit_functions",
    summary="torch.jit has no script, trace, save, load and eight more",
    range=">=2.16",
    edits=tuple(Provide(f"torch.jit:{name}", _Fetch(name)) for name in _HOMES),
    on_apply=_export,
    on_revert=_unexport,
    probe=Probe(_probe, [[0, 2], True]),
)
