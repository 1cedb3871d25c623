"""The outputs of a DDP module that pytree does not find, and whether another backward can follow."""

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from compat.patches._autograd_graph import ancestors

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


def hidden_tensors(leaves: Iterable[Any]) -> Iterator[torch.Tensor]:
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


def producers(values: Iterable[Any]) -> set[Any]:
    """The autograd nodes of the tensors. A view that the caller changes in place keeps only its base's."""
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.grad_fn is not None]
    return {
        (tensor if tensor._base is None else tensor._base).grad_fn or tensor.grad_fn for tensor in tensors
    }


@functools.cache
def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved") for name in dir(kind))


class _Output:
    """Lives as long as an output's autograd node."""


class UsableOutputs:
    """The outputs that can still be differentiated: they are alive, and none of their graph is freed."""

    def __init__(self) -> None:
        self._usable: weakref.WeakSet[_Output] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return bool(self._usable)

    def add(self, nodes: Iterable[Any]) -> None:
        dependants = collections.defaultdict(list)
        for node in nodes:
            output = node.metadata[f"compat_output_{id(self)}"] = _Output()
            self._usable.add(output)
            for each in ancestors(node):
                if each is node or _saves_tensors(each.__class__):
                    dependants[each].append(weakref.ref(output))
        for node, outputs in dependants.items():
            node.register_prehook(functools.partial(self._at_node, outputs))

    def _at_node(self, outputs: list[weakref.ref[_Output]], gradients: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and not _keeps_graph():
            self._usable.difference_update(filter(None, (reference() for reference in outputs)))


def _keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()
