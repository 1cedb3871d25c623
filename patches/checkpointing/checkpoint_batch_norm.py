"""Under an activation checkpoint, batch norm counts each batch twice, and spectral norm gets wrong gradients.

The second pass runs each layer again, and so updates its buffers again. Where the result depends on them, as
in spectral norm and fake quantization, it also recomputes other values than the forward had.

We note the buffers of torch's stateful layers as the first pass finds them. The second pass starts from those
values, and leaves the buffers as it found them. Other buffers are left alone, since their library may allow
for the second pass by itself. A compiled block inside a checkpoint is covered too. A layer under TorchScript
or `vmap`, or one whose `forward` you call directly, is not.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat.patches.checkpointing import _layer_state

_CHECKPOINT = "torch.utils.checkpoint"


def _begin(original: Callable[..., None], self: Any, frame: Any) -> None:
    original(self, frame)
    self.compat_state = _layer_state.StartingState()
    frame.recompute_fn = self.compat_state.replaying(frame.recompute_fn)


def _enter(original: Callable[..., Any], self: Any) -> Any:
    result = original(self)
    self.compat_state.__enter__()
    return result


def _exit(original: Callable[..., Any], self: Any, *args: Any) -> Any:
    self.compat_state.__exit__()
    return original(self, *args)


def _reentrant(original: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    with _layer_state.StartingState() as state:
        result = original(ctx, *args)
    ctx.run_function = state.replaying(ctx.run_function)
    return result


def _call_layer(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return original(self, *args, **kwargs)
    _layer_state.before_writing(self)
    if not _layer_state.is_in_first_pass():
        return original(self, *args, **kwargs)
    with _layer_state.running(self):
        return original(self, *args, **kwargs)


def _call_hook(original: Callable[..., None], self: Any, module: Any, inputs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and _layer_state.is_in_first_pass():
        _layer_state.note(_layer_state.written_by(module))
    original(self, module, inputs)


def _compile_graph(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph gets the buffers as inputs, and runs none of the layers' code."""
    layers = [each for each in self.side_effects.keepalive if isinstance(each, torch.nn.Module)]
    buffers = {id(buffer) for layer in layers for buffer in _layer_state.written_by(layer)}
    places = [place for place, each in enumerate(self.graphargs) if buffers and id(each.example) in buffers]
    graph = original(self, *args, **kwargs)
    # A graph that is exported or stored must stay the backend's own object.
    if not places or self.export or getattr(self, "package", None):
        return graph
    return _layer_state.NotingGraph(graph, places)


def _probe() -> list[Any]:
    from torch.utils.checkpoint import checkpoint

    norm: Any = torch.nn.BatchNorm1d(1)
    x = torch.tensor([[9.0], [11.0]], requires_grad=True)
    checkpoint(torch.nn.Sequential(norm, torch.nn.Tanh()), x, use_reentrant=False).sum().backward()
    return [norm.running_mean, norm.num_batches_tracked]


_LAYERS = (
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.utils.parametrizations:_SpectralNorm",
    "torch.ao.quantization.fake_quantize:FakeQuantizeBase",
    "torch.ao.quantization.observer:ObserverBase",
)

PATCH = Patch(
    name="checkpoint_batch_norm",
    summary="An activation checkpoint updates the state of batch norm or spectral norm twice",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/96136",
    edits=(
        Wrap(f"{_CHECKPOINT}:_checkpoint_hook.__init__", _begin),
        Wrap(f"{_CHECKPOINT}:_checkpoint_hook.__enter__", _enter),
        Wrap(f"{_CHECKPOINT}:_checkpoint_hook.__exit__", _exit),
        Wrap(f"{_CHECKPOINT}:CheckpointFunction.forward", _reentrant, same_parameters=True),
        # Not `forward`, which TorchScript compiles and subclasses replace.
        *(Wrap(f"{layer}._call_impl", _call_layer) for layer in _LAYERS),
        Wrap("torch.nn.utils.spectral_norm:SpectralNorm.__call__", _call_hook),
        Wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler", _compile_graph),
    ),
    probe=Probe(_probe, [[1.0], 1]),
)
