"""`torch.onnx.export(dynamo=True)` optimizes the graph, as `optimize` is now True by default.

So the file has other nodes and weights: a batch norm is folded into its convolution, for example.
"""

from compat._engine.declaration import Call, Change, OldDefault, Patch, Probe
from compat.patches.old_behaviour._onnx import EXPORT, exported


def _probe() -> bool:
    default, plain = exported(dynamo=True), exported(dynamo=True, optimize=False)
    return len(default.graph.node) == len(plain.graph.node)


PATCH = Patch(
    name="onnx_optimize",
    summary="torch.onnx.export with dynamo=True optimizes the graph by default",
    range=">=2.7",
    upstream="https://github.com/pytorch/pytorch/pull/146187",
    change=Change("2.7", (Call(("torch.onnx.export",), unless="optimize", only_with="dynamo"),)),
    edits=(OldDefault(EXPORT, "optimize", False),),
    probe=Probe(_probe, True),
)
