"""`ImportError` or `AttributeError` for a public name that torch removed, though it can still do the work.

We bind most of them to an object that is still there, and write the others in terms of what torch has. A
feature that is really gone is not restored.

- From 2.14, `torch.cholesky` and `torch.qr` raise
  "This function was deprecated since version 1.9 and is now removed". We call `torch.linalg.cholesky` and
  `torch.linalg.qr`, for the tensor methods too.
- `export_for_inference` is a strict `export`, and then `run_decompositions`.
- `export_for_training` is `export`, so `strict` defaults to false, as it has since 2.8.
- `definitely_true` and `definitely_false` are false for a condition that depends on data, as they were.
- A scheduler's `print_lr` prints the line that it did.
- `is_better` is `_is_better`. As on stock torch, `ReduceLROnPlateau.step` does not call an override of the
  old name.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Alias, Patch, Probe, Provide, Wrap

_OURS = "compat.patches.old_names._old_functions"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_VERIFICATION = "torch.onnx.verification"
_OLD_VERIFICATION = "torch.onnx._internal.torchscript_exporter.verification"
_SCHEDULERS = "torch.optim.lr_scheduler"


def _cholesky(original: Any, input: torch.Tensor, upper: bool = False, *, out: Any = None) -> torch.Tensor:
    return torch.linalg.cholesky(input, upper=upper, out=out)


def _qr(original: Any, input: torch.Tensor, some: bool = True, *, out: Any = None) -> Any:
    return torch.linalg.qr(input, "reduced" if some else "complete", out=out)


def print_lr(self: Any, is_verbose: bool, group: Any, lr: float, epoch: float | None = None) -> None:
    if is_verbose:
        when = f"{epoch:.2f}" if isinstance(epoch, float) else f"{epoch or 0:05d}"
        start = "Adjusting" if epoch is None else f"Epoch {when}: adjusting"
        print(f"{start} learning rate of group {group} to {lr:.4e}.")


def _print_lr() -> Callable[..., None]:
    return print_lr


def _is_better() -> Any:
    return vars(torch.optim.lr_scheduler.ReduceLROnPlateau)["_is_better"]


def _probe() -> list[Any]:
    from torch.serialization import FILE_LIKE  # type: ignore[attr-defined]

    program = torch.export.export_for_training(torch.nn.ReLU(), (torch.ones(1),))
    return [bool(FILE_LIKE), program.module()(torch.tensor([-1.0])), torch.cholesky(torch.tensor([[4.0]]))]


PATCH = Patch(
    name="removed_names",
    summary="export_for_training, torch.cholesky, torch.qr and other public names are gone",
    range=">=2.7",
    edits=(
        Alias("torch.serialization:FILE_LIKE", "torch.types:FileLike"),
        Provide(f"{_SCHEDULERS}:LRScheduler.print_lr", _print_lr),
        Alias("torch.export:export_for_inference", f"{_OURS}:export_for_inference", range=">=2.8"),
        Alias("torch.onnx.utils:is_in_onnx_export", "torch.onnx:is_in_onnx_export", range=">=2.8"),
        Alias(f"{_SHAPES}:definitely_true", f"{_OURS}:definitely_true", range=">=2.8"),
        Alias(f"{_SHAPES}:definitely_false", f"{_OURS}:definitely_false", range=">=2.8"),
        Alias(f"{_VERIFICATION}:verify", f"{_OLD_VERIFICATION}:verify", range=">=2.9"),
        Alias(f"{_VERIFICATION}:OnnxBackend", f"{_OLD_VERIFICATION}:OnnxBackend", range=">=2.9"),
        Alias(
            f"{_VERIFICATION}:VerificationOptions", f"{_OLD_VERIFICATION}:VerificationOptions", range=">=2.9"
        ),
        Provide(f"{_SCHEDULERS}:ReduceLROnPlateau.is_better", _is_better, range=">=2.9"),
        Alias("torch.export:export_for_training", "torch.export:export", range=">=2.11"),
        Alias(f"{_SHAPES}:has_hint", f"{_SHAPES}:has_guarding_hint", range=">=2.12"),
        Wrap("torch._linalg_utils:cholesky", _cholesky, in_place=True, range=">=2.14"),
        Wrap("torch._linalg_utils:qr", _qr, in_place=True, range=">=2.14"),
    ),
    probe=Probe(_probe, [True, [0], [[2]]]),
)
