"""The buffers of torch's stateful layers, as a checkpoint's first pass found them."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from compat._engine.outcomes import mattered

_COUNT = "num_batches_tracked"
# Each buffer, with a copy of its values.
Copies = list[tuple[Tensor, Tensor]]


def _names_written_by(layer: nn.Module) -> list[str]:
    if isinstance(layer, _NormBase):
        is_tracking = layer.training and layer.track_running_stats and layer.momentum != 0
        return ["running_mean", "running_var", _COUNT] if is_tracking else []
    if not layer.training:
        return []
    if isinstance(layer, _SpectralNorm):
        return ["_u", "_v"]
    hooks = [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)]
    return [f"{hook.name}_{vector}" for hook in hooks for vector in "uv"]


def _only_read_by(layer: nn.Module) -> list[Any]:
    """A layer in evaluation reads the buffers that a later call in training may update."""
    return [] if layer.training else [each for each in layer._buffers.values() if each is not None]


def _is_quantizer(layer: nn.Module) -> bool:
    return type(layer).__module__ in ("torch.ao.quantization.fake_quantize", "torch.ao.quantization.observer")


def written_by(layer: nn.Module) -> list[Any]:
    """The buffers that a call of one of torch's layers may update."""
    if _is_quantizer(layer):  # a fused one writes to its observer's too
        return [each for part in filter(_is_quantizer, layer.modules()) for each in part.buffers(False)]
    return [layer._buffers[name] for name in _names_written_by(layer) if layer._buffers.get(name) is not None]


def _copies(buffers: Iterable[Any]) -> Copies:
    """A selective checkpoint must not see these ops, and a tensor that is being traced has no values."""
    local = [getattr(each, "_local_tensor", each) for each in buffers]
    plain = [each for each in local if type(each) is Tensor and not torch._is_functional_tensor(each)]
    with torch._C._DisableTorchDispatch():
        return [(each, each.detach().clone()) for each in plain if not each.is_inference()]


def _write(copies: Copies) -> None:
    """Through `.data`, since another call of the layer may have saved the buffer for its backward."""
    with torch._C._DisableTorchDispatch():
        for buffer, values in copies:
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:  # an observer learns the number of channels in its first call
                buffer.data = values.clone()


class _FirstPasses(threading.local):
    def __init__(self) -> None:
        self.running: list[StartingState] = []
        # Those that the running graph updates. Under `backend="eager"`, it runs its checkpoints as they are.
        self.buffers_of_graph: list[Tensor] = []


_first_passes = _FirstPasses()
# The checkpoints that have read a buffer and made no copy, since most such layers are frozen for good.
_readers: "weakref.WeakSet[StartingState]" = weakref.WeakSet()


class StartingState:
    """A context manager for the first pass of one checkpoint."""

    def __init__(self) -> None:
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.only_read: dict[int, Tensor] = {}

    def __enter__(self) -> "StartingState":
        # A pass that raised in a generator ends only when that is collected, perhaps in another thread.
        self._running = _first_passes.running
        self._running.append(self)
        if _first_passes.buffers_of_graph:
            note(_first_passes.buffers_of_graph)
        return self

    def __exit__(self, *error: object) -> None:
        self._running.remove(self)

    def replaying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def second_pass(*args: Any, **kwargs: Any) -> Any:
            if not self.copies:
                return function(*args, **kwargs)
            mattered("checkpoint_batch_norm", "a checkpoint would have updated the state of a layer twice")
            found = _copies(buffer for buffer, _ in self.copies.values())
            _write(list(self.copies.values()))
            try:
                return function(*args, **kwargs)
            finally:
                _write(found)

        return second_pass


def is_in_first_pass() -> bool:
    return bool(_first_passes.running)


def _keep(copies: Copies) -> None:
    for state in _first_passes.running:
        for buffer, values in copies:
            state.copies.setdefault(id(buffer), (buffer, values))


def note(buffers: Iterable[Any]) -> None:
    _keep(_copies(buffers))


def before_writing(layer: nn.Module) -> None:
    if _readers and layer.training:
        _copy_for_readers(written_by(layer))


def _copy_for_readers(buffers: list[Any]) -> None:
    for state in list(_readers):
        for buffer, values in _copies(each for each in buffers if id(each) in state.only_read):
            state.copies.setdefault(id(buffer), (buffer, values))


@contextlib.contextmanager
def running(layer: nn.Module) -> Iterator[None]:
    for state in _first_passes.running if (read := _only_read_by(layer)) else ():
        state.only_read |= {id(each): each for each in read}
        _readers.add(state)
    before = _copies(written_by(layer))
    count: Any = (
        layer._buffers.get(_COUNT) if before and isinstance(layer, nn.modules.batchnorm._BatchNorm) else None
    )
    version = None if count is None else count._version
    yield
    # A job's own hook may hold the statistics still in the first pass, and leave them to the second.
    if count is None or count._version != version:
        # A lazy layer has only now made its statistics, which do not affect its result.
        _keep(before + _copies(each for each in written_by(layer) if not any(each is b for b, _ in before)))


class NotingGraph:
    """A compiled graph that updates those of its inputs that are at `places`."""

    def __init__(self, graph: Callable[..., Any], places: list[int]) -> None:
        self.graph, self.places = graph, places

    def __call__(self, *inputs: Any) -> Any:
        outer, buffers = _first_passes.buffers_of_graph, [inputs[place] for place in self.places]
        _copy_for_readers(buffers)
        if is_in_first_pass():
            note(buffers)
        _first_passes.buffers_of_graph = buffers
        try:
            return self.graph(*inputs)
        finally:
            _first_passes.buffers_of_graph = outer
