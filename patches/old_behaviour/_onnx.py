"""What the patches of `torch.onnx.export` share."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.errors import CannotProbe

EXPORT = "torch.onnx:export"


class _DefaultOpset(int):
    """The patch for an earlier change may lower it further."""


def with_opset(opset: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from compat._engine.callers import is_called_by_torch

    given = kwargs["opset_version"]
    if (given is None or (isinstance(given, _DefaultOpset) and given > opset)) and not is_called_by_torch():
        kwargs["opset_version"] = _DefaultOpset(opset)
    return original(*args, **kwargs)


class _AddsConstant(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(2) * 2


def exported(**options: Any) -> Any:
    """The ONNX model of a small module."""
    try:
        import onnx
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise CannotProbe(f"it needs the package {error.name}") from error
    model, file = _AddsConstant().eval(), io.BytesIO()
    target: Any = None if options.get("dynamo") else file
    with contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(model, (torch.ones(1, 1, 2),), target, **options)
    return program.model_proto if program else onnx.load_from_string(file.getvalue())


def opset_of(model: Any) -> int:
    return int(next(each.version for each in model.opset_import if not each.domain))
