"""What we do not support, found before anything is changed."""

from collections.abc import Iterable, Iterator
from typing import Any

import deepspeed
import torch
import torch._dynamo
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from packaging.specifiers import SpecifierSet

from compat._engine.versions import release_of
from compat.autograd import compiled_autograd_enabled

TESTED_DEEPSPEED = ">=0.20.2,<0.21"

_OFFLOAD_INTERNALS = ("forward_hooks", "backward_hooks", "fwd_pre_hook")
_OPTIMIZER_INTERNALS = (
    "_grad_acc_hooks",
    "_leaf_module_hooks",
    "backward_prologue",
    "fp16_groups",
    "get_param_comm_dtype",
    "parameter_offload",
    "partition_grads",
    "persistent_parameters",
    "reduce_and_partition_stream",
)
_PARAMETER_INTERNALS = ("ds_numel", "ds_persist", "ds_process_group", "ds_shape", "ds_status", "ds_tensor")


class UnsupportedError(RuntimeError):
    """`compat.zero3` cannot run this engine, model or option. The message names which."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"compat.zero3 does not support {what}")


def check_engine(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"expected the engine from deepspeed.initialize(), got {type(engine).__name__}")
    if release_of(deepspeed.__version__) not in SpecifierSet(TESTED_DEEPSPEED):
        raise unsupported(f"DeepSpeed {deepspeed.__version__}: the tested range is {TESTED_DEEPSPEED}")
    check_autograd()
    for find in (_unsupported_features, _missing_internals, _unsupported_layouts):
        for what in find(engine):
            raise unsupported(what)
    check_gradient_hooks(engine, partitioned_parameters(engine.module))


def check_autograd() -> None:
    if compiled_autograd_enabled() or torch._dynamo.config.compiled_autograd:
        raise unsupported("compiled autograd")


def check_gradient_hooks(engine: Any, params: Iterable[Any]) -> None:
    """Gradients go straight to this engine's optimizer, so no hook on a parameter would see them."""
    own = {handle.id for handle in getattr(engine.optimizer, "_grad_acc_hooks", ())}
    for param in params:
        if param._backward_hooks or not own.issuperset(param._post_accumulate_grad_hooks or ()):
            name = next((name for name, each in engine.module.named_parameters() if each is param), "?")
            raise unsupported(
                f"gradient hooks on a parameter ({name}): they would never run. A second engine for the "
                "same model adds some, so remove the handle before calling deepspeed.initialize() again"
            )


def _unsupported_features(engine: Any) -> Iterator[str]:
    if engine.zero_optimization_stage() != 3:
        yield f"ZeRO stage {int(engine.zero_optimization_stage())}: it needs stage 3"
    for name in ("offload_param", "offload_optimizer"):
        if getattr(getattr(engine, f"zero_{name}")(), "device", None) == "nvme":
            yield f"NVMe offload ({name})"
    for name in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"):
        if getattr(engine, name)():
            yield f"ZeRO++ ({name})"
    if engine.zero_hpz_partition_size() > 1:
        yield "ZeRO++ (zero_hpz_partition_size)"
    if engine.is_deepcompile_enabled() or engine.is_deepcompile_active():
        yield "an engine with DeepCompile on"
    if getattr(engine, "_is_compiled_autograd_enabled", False):
        yield "compiled autograd"
    if any(module._compiled_call_impl is not None for module in engine.module.modules()):
        yield "a model that is already compiled, by compat.zero3, engine.compile() or Module.compile()"
    if isinstance(engine.module, torch._dynamo.OptimizedModule):
        yield "a model that is already compiled by torch.compile"
    if type(engine) is not deepspeed.DeepSpeedEngine:
        yield f"the engine class {type(engine).__name__}"
    if type(engine.optimizer) not in (DeepSpeedZeroOptimizer_Stage3, DeepSpeedZeRoOffload):
        yield f"the optimizer wrapper {type(engine.optimizer).__name__}"
    if engine.mpu is not None or engine.autotp_size() > 1 or engine.sequence_parallel_size > 1:
        yield "tensor or sequence parallelism"
    if engine.has_moe_layers:
        yield "expert parallelism"
    for flag, name in (("zenflow", "ZenFlow"), ("use_muon", "the Muon optimizer")):
        if getattr(engine.optimizer, flag, False):
            yield name


def _missing_internals(engine: Any) -> Iterator[str]:
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    expected: list[tuple[Any, tuple[str, ...]]] = [(offload, _OFFLOAD_INTERNALS)]
    if isinstance(engine.optimizer, DeepSpeedZeroOptimizer_Stage3):
        expected.insert(0, (engine.optimizer, _OPTIMIZER_INTERNALS))
    expected += [(param, _PARAMETER_INTERNALS) for param in partitioned_parameters(engine.module)]
    for owner, names in expected:
        for name in names:
            if not hasattr(owner, name):
                yield f"this build of DeepSpeed: the internal {type(owner).__name__}.{name} is missing"


def _unsupported_layouts(engine: Any) -> Iterator[str]:
    params = partitioned_parameters(engine.module)
    if len({id(param.ds_process_group) for param in params}) > 1:
        yield "parameters that are partitioned over different process groups"
    for param in params:
        # zero.Init can set these up from a config other than the engine's.
        if getattr(param, "nvme_swapper", None) is not None:
            yield "NVMe offload (zero.Init)"
        if getattr(param, "ds_zero_param_process_group", None) is not None:
            yield "ZeRO++ (secondary partitions)"
        if param.ds_tensor.dtype != param.dtype:
            yield f"quantized partitions: a {param.dtype} parameter is stored as {param.ds_tensor.dtype}"


def partitioned_parameters(module: torch.nn.Module) -> list[Any]:
    return [param for param in module.parameters() if hasattr(param, "ds_id")]
