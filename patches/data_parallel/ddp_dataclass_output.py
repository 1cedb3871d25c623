"""With `static_graph=True`, DDP never averages the gradients of a module that returns a dataclass.

DDP starts averaging when the first backward passes through the module's outputs, and it looks for them only
in containers that pytree knows. We find the tensors in any other container or object, and start it from those
too. The output itself is left as it is.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered

_HOLD_NO_OUTPUTS = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    yield from getattr(value, "__dict__", {}).values()
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # a slot may be empty
                    yield slot.__get__(value)


def _hidden_tensors(leaves: Iterable[Any]) -> Iterator[torch.Tensor]:
    seen = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    unvisited = list(leaves)
    while unvisited:
        value = unvisited.pop()
        if id(value) not in seen and not isinstance(value, _HOLD_NO_OUTPUTS):
            seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                yield value
            else:
                unvisited += _members(value)


def _hook_hidden_outputs(original: Callable[..., Any], ctx: Any, ddp_weakref: Any, *inputs: Any) -> Any:
    def start_averaging(gradient: Any) -> None:
        ddp = ddp_weakref()
        if ddp is not None and not ddp._static_graph_delay_allreduce_enqueued:
            sink: Any = torch.nn.parallel.distributed._DDPSink
            sink.backward(types.SimpleNamespace(ddp_weakref=ddp_weakref))
            mattered("ddp_dataclass_output", "DDP would not have averaged gradients, as it missed an output")

    if ddp_weakref().static_graph:
        for tensor in _hidden_tensors(inputs):
            # A view loses its hooks if the caller changes it in place.
            for hooked in (tensor, tensor._base):
                if hooked is not None and hooked.grad_fn is not None:
                    hooked.register_hook(start_averaging)
    return original(ctx, ddp_weakref, *inputs)


def _probe() -> float:
    @dataclasses.dataclass
    class Output:
        loss: torch.Tensor

    layer: Any = torch.nn.Linear(1, 1, bias=False)
    layer.register_forward_hook(lambda module, inputs, output: Output(output.sum()))
    model = torch.nn.parallel.DistributedDataParallel(layer, static_graph=True)
    model(torch.tensor([1.0 + 2 * torch.distributed.get_rank()])).loss.backward()
    return float(layer.weight.grad)


PATCH = Patch(
    name="ddp_dataclass_output",
    summary="With static_graph, DDP never averages gradients if the module returns a dataclass",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/93125",
    edits=(Wrap("torch.nn.parallel.distributed:_DDPSink.forward", _hook_hidden_outputs),),
    probe=Probe(_probe, 2.0, ranks=2),
)
