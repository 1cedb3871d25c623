"""All that we know of DeepSpeed's internals, behind types. No other module here touches them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import deepspeed
import torch
import torch._dynamo
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload, ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch.utils.hooks import RemovableHandle

from compat._shadow import shadow

TESTED_RANGE = ">=0.20.2,<0.21"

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

# What ZeRO-3 may put in place of `torch.nn.functional.linear`.
zero3_linear: Callable[..., torch.Tensor] = zero3_linear_wrap
# The class of a module's `_parameters` under ZeRO-3.
ParameterDict: TypeAlias = ZeROOrderedDict


def installed_version() -> str:
    return str(deepspeed.__version__)


def owner_of(parameters: ParameterDict) -> torch.nn.Module:
    return parameters._parent_module


def stop_gathering_on_lookup(parameters: object) -> None:
    """Each engine forward tells the parameter dicts to gather whatever is looked up in them."""
    if getattr(parameters, "_in_forward", False):
        vars(parameters)["_in_forward"] = False


def current_stream() -> torch.Stream:
    return get_accelerator().current_stream()


def new_event() -> torch.Event:
    return get_accelerator().Event()


def host_may_run_ahead() -> bool:
    """Whether the device's allocator copes with any amount of queued work."""
    return bool(get_accelerator().handles_memory_backpressure())


def is_zero3_parameter(value: object) -> bool:
    return hasattr(value, "ds_id")


def is_placeholder(value: Any) -> bool:
    """Whether it is a parameter whose elements ZeRO-3 has taken away."""
    is_empty = isinstance(value, torch.nn.Parameter) and hasattr(value, "ds_numel") and not value.numel()
    return is_empty and bool(value.ds_numel)


def zero3_parameters(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [param for param in module.parameters() if is_zero3_parameter(param)]


class Zero3Parameter:
    """`shape` and `numel` are those of the whole parameter. What DeepSpeed may change is a property."""

    def __init__(self, param: Any) -> None:
        self._param = param
        self.param: torch.nn.Parameter = param
        self.id: int = param.ds_id
        self.shape = torch.Size(param.ds_shape)
        self.numel: int = param.ds_numel
        self.shard_numel: int = param.ds_tensor.ds_numel
        self.dtype: torch.dtype = param.dtype
        self.device: torch.device = param.device
        self.group: dist.ProcessGroup | None = param.ds_process_group

    @property
    def shard(self) -> torch.Tensor:
        return self._param.ds_tensor

    @property
    def persistent(self) -> bool:
        return bool(self._param.ds_persist)

    @property
    def resident(self) -> bool:
        """Whether DeepSpeed holds it whole: it is persistent, or inside `GatheredParameters`."""
        return self._param.ds_status is ZeroParamStatus.AVAILABLE

    @property
    def partitioned(self) -> bool:
        return self._param.ds_status is ZeroParamStatus.NOT_AVAILABLE

    @property
    def comm_dtype(self) -> torch.dtype | None:
        """The dtype in which it is marked to travel, if any."""
        return getattr(self._param, "comm_dtype", None)

    def make_resident(self, whole: torch.Tensor) -> None:
        self._param.data = whole
        self._param.ds_status = ZeroParamStatus.AVAILABLE


class Settings(NamedTuple):
    """The sizes in the user's config, in elements."""

    prefetch: int
    live: int
    reuse_distance: int
    reduce: int


class Engine:
    """An engine with its optimizer. One built for inference has a stand-in that only partitions."""

    def __init__(self, engine: Any) -> None:
        if not isinstance(engine, deepspeed.DeepSpeedEngine):
            raise TypeError(f"expected the engine from deepspeed.initialize(), got {type(engine).__name__}")
        self._engine, self._optimizer = engine, engine.optimizer
        self.module: torch.nn.Module = engine.module

    def settings(self) -> Settings:
        return Settings(
            prefetch=self._engine.zero_prefetch_bucket_size(),
            live=self._engine.zero_max_live_parameters(),
            reuse_distance=self._engine.zero_max_reuse_distance(),
            reduce=self._engine.zero_reduce_bucket_size(),
        )

    def optimized_ids(self) -> set[int]:
        return {param.ds_id for group in getattr(self._optimizer, "fp16_groups", ()) for param in group}

    def reduce_dtype(self, parameter: Zero3Parameter) -> torch.dtype:
        return parameter.comm_dtype or self._optimizer.get_param_comm_dtype(parameter.param)

    @property
    def gradient_stream(self) -> torch.Stream | None:
        """DeepSpeed writes gradients on this stream alone, so it waits for no other before it reads them."""
        return self._optimizer.reduce_and_partition_stream

    def accept_gradients(self, parameters: Sequence[Zero3Parameter], shards: list[torch.Tensor]) -> None:
        """Give the optimizer this rank's shards of the reduced gradients."""
        params = [parameter.param for parameter in parameters]
        # DeepSpeed clears `.grad` here, but a direct use of a resident parameter may still be in it.
        direct = [param.grad for param in params]
        self._optimizer.partition_grads(params, shards)
        for param, grad in zip(params, direct, strict=True):
            if grad is not None:
                param.grad = grad

    def module_hooks(self) -> list[RemovableHandle]:
        """The hooks with which eager ZeRO-3 gathers and releases."""
        leaf_hooks = getattr(self._optimizer, "_leaf_module_hooks", ())
        offload = self._offload
        return [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks, *leaf_hooks]

    def gradient_hook_ids(self) -> set[int]:
        return {handle.id for handle in getattr(self._optimizer, "_grad_acc_hooks", ())}

    def replace_compile(self, undo: contextlib.ExitStack, replacement: Callable[..., None]) -> None:
        undo.enter_context(shadow(self._engine, "compile", replacement))

    def before_backward(self, undo: contextlib.ExitStack, callback: Callable[[], None]) -> None:
        """Inside autograd's run, and before DeepSpeed queues the epilogue that reads the gradients."""
        original = getattr(self._optimizer, "backward_prologue", None)
        if original is None:
            return

        def prologue() -> None:
            callback()
            original()

        undo.enter_context(shadow(self._optimizer, "backward_prologue", prologue))

    def before_persistent_gather(self, undo: contextlib.ExitStack, callback: Callable[[], None]) -> None:
        """After each step DeepSpeed gathers the absent persistent parameters, through the first of them."""
        persistent = getattr(self._optimizer, "persistent_parameters", ())
        if not persistent or not hasattr(self._optimizer, "backward_prologue"):
            return
        original = persistent[0].all_gather

        def all_gather(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs and args[0] is self._optimizer.persistent_parameters:
                callback()
            return original(*args, **kwargs)

        undo.enter_context(shadow(persistent[0], "all_gather", all_gather))

    def obstacles(self) -> Iterator[str]:
        """What we do not support in this engine. Stop at the first: each check relies on those before."""
        yield from self._unsupported_features()
        yield from self._missing_internals()
        yield from self._unsupported_layouts()

    @property
    def _offload(self) -> Any:
        return getattr(self._optimizer, "parameter_offload", self._optimizer)

    def _unsupported_features(self) -> Iterator[str]:
        engine = self._engine
        if engine.zero_optimization_stage() != 3:
            yield f"ZeRO stage {int(engine.zero_optimization_stage())}: it needs stage 3"
        for name in ("offload_param", "offload_optimizer"):
            if getattr(getattr(engine, f"zero_{name}")(), "device", None) == "nvme":
                yield f"NVMe offload ({name})"
        for what in ("weights", "nontrainable_weights", "gradients"):
            if getattr(engine, f"zero_quantized_{what}")():
                yield f"ZeRO++ (zero_quantized_{what})"
        if engine.zero_hpz_partition_size() > 1:
            yield "ZeRO++ (zero_hpz_partition_size)"
        if engine.is_deepcompile_enabled() or engine.is_deepcompile_active():
            yield "an engine with DeepCompile on"
        if getattr(engine, "_is_compiled_autograd_enabled", False):
            yield "compiled autograd"
        if any(module._compiled_call_impl is not None for module in self.module.modules()):
            yield (
                "a model that is already compiled, by compat.zero3, engine.compile() or Module.compile(): "
                "in Trainer, leave torch_compile off"
            )
        if isinstance(self.module, torch._dynamo.OptimizedModule):
            yield "a model that is already compiled by torch.compile: in Trainer, leave torch_compile off"
        if any(getattr(module, "_is_compiled_by_compat", False) for module in self.module.modules()):
            yield "a model that compat.huggingface has compiled, which works under ZeRO-3 as it is"
        if type(engine) is not deepspeed.DeepSpeedEngine:
            yield f"the engine class {type(engine).__name__}"
        if type(self._optimizer) not in (DeepSpeedZeroOptimizer_Stage3, DeepSpeedZeRoOffload):
            yield f"the optimizer wrapper {type(self._optimizer).__name__}"
        if engine.mpu is not None or engine.autotp_size() > 1 or engine.sequence_parallel_size > 1:
            yield "tensor or sequence parallelism"
        if engine.has_moe_layers:
            yield "expert parallelism"
        for flag, name in (("zenflow", "ZenFlow"), ("use_muon", "the Muon optimizer")):
            if getattr(self._optimizer, flag, False):
                yield name

    def _missing_internals(self) -> Iterator[str]:
        expected: list[tuple[Any, tuple[str, ...]]] = [(self._offload, _OFFLOAD_INTERNALS)]
        if isinstance(self._optimizer, DeepSpeedZeroOptimizer_Stage3):
            expected.insert(0, (self._optimizer, _OPTIMIZER_INTERNALS))
        expected += [(param, _PARAMETER_INTERNALS) for param in zero3_parameters(self.module)]
        for owner, names in expected:
            for name in names:
                if not hasattr(owner, name):
                    yield f"this build of DeepSpeed: the internal {type(owner).__name__}.{name} is missing"

    def _unsupported_layouts(self) -> Iterator[str]:
        params: list[Any] = zero3_parameters(self.module)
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
