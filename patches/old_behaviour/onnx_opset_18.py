"""Both exporters of `torch.onnx.export` write opset 20 by default, and no longer 18.

An older runtime may not load the file.
"""

import functools

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap
from compat.patches.old_behaviour._onnx import EXPORT, exported, opset_of, with_opset


def _probe() -> int:
    return opset_of(exported(dynamo=True))


PATCH = Patch(
    name="onnx_opset_18",
    summary="torch.onnx.export writes a later opset than 18 by default",
    range=">=2.9",
    upstream="https://github.com/pytorch/pytorch/pull/158802",
    change=Change("2.9", (Call(("torch.onnx.export",), unless="opset_version"),)),
    edits=(Wrap(EXPORT, functools.partial(with_opset, 18), in_place=True),),
    probe=Probe(_probe, 18),
)
