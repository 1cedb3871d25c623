"""`torch.onnx.export` picks another exporter, as `dynamo` is now True by default.

The new one needs the package onnxscript, names its nodes differently, puts the weights in a second file, and
may not reach an old `opset_version`.
"""

import io
from typing import Any

import torch

from compat._engine.declaration import Call, Change, OldDefault, Patch, Probe
from compat.patches.old_behaviour._onnx import EXPORT


def _probe() -> bool:
    """Only the TorchScript exporter refuses this argument, and it needs no package for that."""
    file: Any = io.BytesIO()
    try:
        torch.onnx.export(torch.nn.ReLU(), (torch.ones(1),), file, dynamic_shapes=[None])
    except ValueError as error:
        return "dynamic_axes" in str(error)
    return False


PATCH = Patch(
    name="onnx_exporter",
    summary="torch.onnx.export uses the torch.export-based exporter by default",
    range=">=2.9",
    upstream="https://github.com/pytorch/pytorch/pull/159646",
    change=Change("2.9", (Call(("torch.onnx.export",), unless="dynamo"),)),
    edits=(OldDefault(EXPORT, "dynamo", False),),
    probe=Probe(_probe, True),
)
