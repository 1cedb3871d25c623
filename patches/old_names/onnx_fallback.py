"""`TypeError: export() got an unexpected keyword argument 'fallback'` from `torch.onnx.export`.

Torch 2.11 removed it. It mattered only once the torch.export-based exporter had failed, and then retried with
the TorchScript one.

We accept it, and an export that succeeds is unchanged. The retry is gone, so an export that would have fallen
back raises, and points to `dynamo=False`.
"""

import io
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.old_names._old_arguments import Function, OldArgument


def _export(fallback: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except torch.onnx.OnnxExporterError as error:
        if fallback and kwargs.get("dynamo", True):
            raise torch.onnx.OnnxExporterError(
                "The export failed, and this torch can no longer retry it as fallback=True asks. "
                "Pass dynamo=False for the TorchScript exporter"
            ) from error
        raise


def _probe() -> bool:
    # A real export needs the onnx package. This refusal comes from behind the signature, and needs nothing.
    options: Any = {"dynamo": False, "dynamic_shapes": [None], "fallback": False}
    try:
        torch.onnx.export(torch.nn.ReLU(), (torch.ones(1),), io.BytesIO(), **options)  # type: ignore[arg-type]
    except ValueError as error:
        return "dynamic_axes" in str(error)
    return False


PATCH = Patch(
    name="onnx_fallback",
    summary="torch.onnx.export refuses the argument fallback",
    range=">=2.11",
    edits=(
        Wrap(
            "torch.onnx:export", OldArgument("fallback", "torch.onnx.export", _export), same_parameters=True
        ),
    ),
    probe=Probe(_probe, True),
)
