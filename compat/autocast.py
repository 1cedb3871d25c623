"""Autocast for sharded training: which parameters may travel in low precision, and whose setting wins.

`AutocastPolicy` serves any module. The functions serve an engine, under the names that DeepSpeed uses.
"""

import contextlib
import logging
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

__all__ = [
    "AutocastPolicy",
    "autocast_if_enabled",
    "get_all_comm_dtypes",
    "get_autocast_dtype",
    "get_comm_dtype",
    "get_default_autocast_lower_precision_modules",
    "has_comm_dtype",
    "init_autocast_params",
    "is_autocast_initialized",
    "sort_dtypes",
]

_log = logging.getLogger(__name__)

_SafeModules = Iterable[type[torch.nn.Module] | str]
_DEFAULT_SAFE_MODULES = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

# State lives on the engine itself. It is read through vars(), as engines forward getattr to their module.
_POLICY = "_compat_autocast_policy"
_REPORTED = "_compat_autocast_reported"


class _Engine(Protocol):
    @property
    def module(self) -> torch.nn.Module: ...
    def torch_autocast_enabled(self) -> bool: ...
    def torch_autocast_dtype(self) -> torch.dtype: ...
    def zero_quantized_weights(self) -> bool: ...


@dataclass(frozen=True, init=False)
class AutocastPolicy:
    """A low-precision dtype, and the module classes (or their dotted names) that are safe in it."""

    dtype: torch.dtype
    safe_modules: tuple[type[torch.nn.Module], ...]

    def __init__(self, dtype: torch.dtype, safe_modules: _SafeModules | None = None) -> None:
        _check_dtype(dtype)
        if isinstance(safe_modules, (str, type)):
            raise TypeError(f"safe_modules must be a list of classes or dotted names, got {safe_modules!r}")
        classes = _DEFAULT_SAFE_MODULES if safe_modules is None else tuple(map(_module_class, safe_modules))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "safe_modules", classes)

    def mark(self, module: torch.nn.Module) -> None:
        """Set `comm_dtype` on the floating-point parameters that only safe modules own; clear the rest."""
        unsafe = {
            id(param)
            for owner in module.modules()
            if not isinstance(owner, self.safe_modules)
            for param in owner.parameters(recurse=False)
        }
        for param in module.parameters():
            if id(param) not in unsafe and param.is_floating_point():
                vars(param)["comm_dtype"] = self.dtype
            else:
                vars(param).pop("comm_dtype", None)

    def autocast(self, module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Autocast to `dtype` on the module's devices, whatever the caller's autocast is."""
        return _autocast(_device_types(module), self.dtype)


def init_autocast_params(
    engine: _Engine, dtype: torch.dtype, safe_modules: _SafeModules | None = None
) -> None:
    """Mark the engine's parameters, replacing earlier marks. Bad input changes nothing."""
    if engine.zero_quantized_weights():
        raise ValueError("autocast cannot be combined with zero_quantized_weights")
    policy = AutocastPolicy(dtype, safe_modules)
    policy.mark(engine.module)
    vars(engine)[_POLICY] = policy


def is_autocast_initialized(engine: _Engine) -> bool:
    """Whether `init_autocast_params` has run for this engine."""
    return _POLICY in vars(engine)


def get_autocast_dtype(engine: _Engine) -> torch.dtype | None:
    """The dtype given to `init_autocast_params` for this engine, or None before that."""
    return vars(engine)[_POLICY].dtype if is_autocast_initialized(engine) else None


@contextlib.contextmanager
def autocast_if_enabled(engine: _Engine) -> Iterator[None]:
    """Apply the engine's autocast setting, on or off, in place of the caller's."""
    dtype = None
    if engine.torch_autocast_enabled():
        dtype = engine.torch_autocast_dtype()
        if dtype is not None:
            _check_dtype(dtype)
    devices = _device_types(engine.module)
    if dtype is None and engine.torch_autocast_enabled():  # a config may leave the dtype to torch
        dtype = torch.get_autocast_dtype(devices[-1])
    if any(map(torch.is_autocast_enabled, devices)):
        _report_once(engine, dtype)
    with _autocast(devices, dtype):
        yield


def has_comm_dtype(param: torch.Tensor) -> bool:
    return hasattr(param, "comm_dtype")


def get_comm_dtype(param: torch.Tensor) -> torch.dtype:
    """The dtype in which a parameter and its gradient travel: its mark, or else its own dtype."""
    return getattr(param, "comm_dtype", param.dtype)


def get_all_comm_dtypes(params: Iterable[torch.Tensor]) -> set[torch.dtype]:
    return set(map(get_comm_dtype, params))


def sort_dtypes(dtypes: Iterable[torch.dtype]) -> list[torch.dtype]:
    """By name, so that every rank gets the same order."""
    return sorted(dtypes, key=str)


def get_default_autocast_lower_precision_modules() -> list[str]:
    return [f"{cls.__module__}.{cls.__qualname__}" for cls in _DEFAULT_SAFE_MODULES]


def _check_dtype(dtype: object) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"the autocast dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")


def _module_class(entry: object) -> type[torch.nn.Module]:
    found: Any = entry
    if isinstance(entry, str):
        try:
            found = pkgutil.resolve_name(entry)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import the safe module {entry!r}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise ValueError(f"the safe module {entry!r} is not a subclass of torch.nn.Module")
    return found


def _device_types(module: torch.nn.Module) -> list[str]:
    found = {tensor.device.type for tensor in (*module.parameters(), *module.buffers())}
    return sorted(filter(torch.amp.is_autocast_available, found)) or ["cpu"]


@contextlib.contextmanager
def _autocast(devices: list[str], dtype: torch.dtype | None) -> Iterator[None]:
    # torch caches each weight's cast, whatever its dtype, until the outermost autocast ends. So casts
    # must cross this boundary in neither direction.
    torch.clear_autocast_cache()
    try:
        with contextlib.ExitStack() as stack:
            for device in devices:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield
    finally:
        torch.clear_autocast_cache()


def _report_once(engine: _Engine, dtype: torch.dtype | None) -> None:
    if _REPORTED in vars(engine):
        return
    vars(engine)[_REPORTED] = True
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not distributed or torch.distributed.get_rank() == 0:
        _log.warning(
            "torch.autocast is on outside the engine; the engine's setting (%s) wins", dtype or "off"
        )
