"""The TorchScript exporter of `torch.onnx.export` writes opset 18 or later by default, and no longer 17.

An older runtime may not load the file. A direct call of the deprecated `torch.onnx.utils.export` keeps
today's default.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap
from compat.patches.old_behaviour._onnx import EXPORT, exported, opset_of, with_opset


def _export(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs["dynamo"] or isinstance(model, torch.export.ExportedProgram):
        return original(model, *args, **kwargs)
    return with_opset(17, original, model, *args, **kwargs)


def _probe() -> int:
    return opset_of(exported(dynamo=False))


PATCH = Patch(
    name="onnx_opset_17",
    summary="The TorchScript exporter of ONNX writes a later opset than 17 by default",
    range=">=2.8",
    change=Change("2.8", (Call(("torch.onnx.export",), unless="opset_version"),)),
    edits=(Wrap(EXPORT, _export, in_place=True),),
    probe=Probe(_probe, 17),
)
