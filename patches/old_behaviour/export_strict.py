"""`torch.export.export` no longer traces with Dynamo, as `strict` is now False by default.

So it accepts other programs, and code that asks whether Dynamo is tracing takes its other branch.
"""

import torch

from compat._engine.declaration import Call, Change, OldDefault, Patch, Probe


def _probe() -> torch.Tensor:
    class TellsDynamo(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + torch.compiler.is_dynamo_compiling()

    return torch.export.export(TellsDynamo(), (torch.zeros(1),)).module()(torch.zeros(1))


PATCH = Patch(
    name="export_strict",
    summary="torch.export.export is not strict by default",
    range=">=2.8",
    upstream="https://github.com/pytorch/pytorch/pull/148790",
    change=Change(
        "2.8", (Call(("torch.export.export", "torch.export.export_for_training"), unless="strict"),)
    ),
    edits=(
        OldDefault("torch.export:export", "strict", True),
        OldDefault("torch.export:export_for_training", "strict", True, range="<2.11"),
    ),
    probe=Probe(_probe, [1.0]),
)
