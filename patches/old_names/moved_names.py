"""`ImportError` or `ModuleNotFoundError` for a private name that frameworks import, and that torch moved.

We make both paths work on every release. They lead to the installed release's own object, and a renamed
module is one module under both names. FSDP2's and DTensor's helpers have patches of their own,
`compiled_autograd` and `moved_op_strategy`.

- The signature is the installed release's, so do not take a successful import as a sign of the version.
- Assigning to a single moved name changes only the path that you assign to.
"""

import importlib

from compat._engine.declaration import Alias, Patch, Probe

_AOT = "torch._functorch._aot_autograd"
_KERNELS = "torch._inductor.kernel"
_ONNX = "torch.onnx"
_EXPORTER = "torch.onnx._internal.torchscript_exporter"
_OLD_OPSET, _NEW_OPSET = f"{_ONNX}.symbolic_opset", f"{_EXPORTER}.symbolic_opset"
_DTENSOR = "torch.distributed.tensor"
_OLD_RING = f"{_DTENSOR}.experimental._attention"
_NEW_RING = f"{_DTENSOR}.experimental._context_parallel._attention"

# The release of the move, the old path and the new one.
_MOVES = (
    ("2.9", f"{_AOT}.traced_function_transforms", f"{_AOT}.graph_capture_wrappers"),
    ("2.9", f"{_AOT}.dispatch_and_compile_graph", f"{_AOT}.graph_capture"),
    ("2.9", f"{_AOT}.jit_compile_runtime_wrappers", f"{_AOT}.graph_compile"),
    ("2.9", f"{_KERNELS}.flex_attention:construct_strides", f"{_KERNELS}.flex.common:construct_strides"),
    ("2.9", f"{_KERNELS}.flex_attention:maybe_realize", f"{_KERNELS}.flex.common:maybe_realize"),
    ("2.9", f"{_ONNX}._globals", f"{_EXPORTER}._globals"),
    ("2.9", f"{_ONNX}._type_utils", f"{_EXPORTER}._type_utils"),
    ("2.9", f"{_ONNX}._internal.jit_utils", f"{_EXPORTER}.jit_utils"),
    ("2.9", f"{_ONNX}._internal.registration", f"{_EXPORTER}.registration"),
    ("2.9", f"{_OLD_OPSET}9:_convolution", f"{_NEW_OPSET}9:_convolution"),
    ("2.9", f"{_OLD_OPSET}9:_convolution_mode", f"{_NEW_OPSET}9:_convolution_mode"),
    ("2.9", f"{_OLD_OPSET}14:_attention_scale", f"{_NEW_OPSET}14:_attention_scale"),
    ("2.9", f"{_OLD_OPSET}14:_causal_attention_mask", f"{_NEW_OPSET}14:_causal_attention_mask"),
)

# Where one of the two paths was never missing, or there are more than two.
_ALIASES = (
    Alias(_NEW_RING, _OLD_RING, range="<2.10"),
    Alias(f"{_OLD_RING}:_AttentionOp", f"{_NEW_RING}:_AttentionOp", range=">=2.10"),
    Alias(f"{_DTENSOR}._ops.registration", f"{_DTENSOR}._ops.utils", range="!=2.10.*"),
    Alias("torch._C._cpu:_is_amx_tile_supported", "torch.cpu:_is_amx_tile_supported", range=">=2.11"),
)


def _both_ways(release: str, old: str, new: str) -> tuple[Alias, Alias]:
    return Alias(old, new, range=f">={release}"), Alias(new, old, range=f"<{release}")


def _probe() -> bool:
    old, new = (importlib.import_module(path) for path in _MOVES[0][1:])
    return old.create_joint is new.create_joint


PATCH = Patch(
    name="moved_names",
    summary="create_joint, _AttentionOp and other private names import by only one of their paths",
    range=">=2.6",
    edits=(*(alias for move in _MOVES for alias in _both_ways(*move)), *_ALIASES),
    probe=Probe(_probe, True),
)
