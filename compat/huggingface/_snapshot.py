"""The state of some modules at one moment, so that code can run again as it ran then, and leave no trace."""

import contextlib
import copy
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import get_device_states, set_device_states

from compat.huggingface import _transformers
from compat.huggingface._foreign import FORWARD_HOOKS

# A tensor of this many entries costs nothing to copy and to keep.
_SMALL = 4096
# Buffers above this size are taken for frozen weights, unless a block's input is as large.
_LARGE_BYTES = 2**24
_BOOKKEEPING = {
    name
    for name in vars(nn.Module()).keys() - {"_buffers", "_modules", "_parameters"}
    if not name.startswith(FORWARD_HOOKS)
}
# ZeRO-3 learns in a first run which other weights a module needs, and counts on that in the second.
_BOOKKEEPING.add("_external_params")

Container = dict[Any, Any] | list[Any]


class _Copy(NamedTuple):
    original: Tensor
    version: int
    values: Tensor | None


class RandomState:
    """Of torch's generators, on the CPU and on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._on_the_cpu = torch.get_rng_state()
        self.devices, self._on_the_devices = get_device_states(like)

    def apply(self) -> None:
        torch.set_rng_state(self._on_the_cpu)
        if self.devices:
            set_device_states(self.devices, self._on_the_devices)

    @contextlib.contextmanager
    def replayed(self, like: Tensor) -> Iterator[None]:
        now = RandomState(like)
        self.apply()
        try:
            yield
        finally:
            now.apply()


def detached(tensor: Tensor) -> Tensor:
    """To hold an activation with its graph would keep both alive for good, as the graph holds the holder."""
    return tensor.detach().requires_grad_() if tensor.grad_fn else tensor


def _read(container: Container) -> Container:
    return list(container) if isinstance(container, list) else dict(container.items())


def _values(container: Container) -> Iterable[Any]:
    return container if isinstance(container, list) else container.values()


def _holds(container: Any, contents: Any) -> bool:
    has_same_keys = (
        len(container) == len(contents) if isinstance(container, list) else list(container) == list(contents)
    )
    return has_same_keys and all(map(operator.is_, _values(container), _values(contents)))


def _is_equal(container: Container, contents: Container) -> bool:
    """In any order. Two numbers that are equal count as the same."""
    now, then = (dict(enumerate(each)) if isinstance(each, list) else each for each in (container, contents))
    if now.keys() != then.keys():
        return False
    others = ((value, then[key]) for key, value in now.items() if value is not then[key])
    return all({type(new), type(old)} <= {int, float} and new == old for new, old in others)


def assign(container: Any, contents: Any) -> None:
    """Another thread may be reading the container, so it is written only where it differs."""
    if _holds(container, contents):
        return
    if isinstance(container, list):
        container[:] = contents
        return
    for key in container.keys() - contents.keys():
        del container[key]
    container.update(contents)
    for key in contents if isinstance(container, OrderedDict) else ():
        container.move_to_end(key)


def _swapped_by_sharding(table: Any, wanted: Any) -> dict[str, Any]:
    """They stay as they are, since FSDP2 swaps a weight for its shard and back, and knows when."""
    return {name: each for name, each in table.items() if _is_shard(each) or _is_shard(wanted.get(name))}


def _is_shard(weight: Any) -> bool:
    return isinstance(weight, nn.Parameter) and hasattr(weight, "_local_tensor")


def _containers(module: nn.Module) -> Iterator[Container]:
    """Its attributes, and the dicts and lists among them, such as PEFT's list of active adapters."""
    yield vars(module)
    for name, value in vars(module).items():
        if isinstance(value, dict | list) and name not in _BOOKKEEPING:
            yield value
        elif name == "config" and hasattr(value, "__dict__"):
            yield vars(value)


def watching(modules: Iterable[nn.Module]) -> Callable[[], bool]:
    """The function says whether any attribute has been bound anew since."""
    contents = [(each, _read(each)) for module in modules for each in _containers(module)]
    return lambda: not all(_holds(*each) for each in contents)


class Snapshot:
    """`scale` is the size of the input, in bytes, beside which a buffer is small or large."""

    def __init__(self, modules: Iterable[nn.Module], scale: int = 0) -> None:
        modules, self._scale = list(modules), scale
        self._weight_tables = {id(module._parameters) for module in modules}
        unique = {id(each): each for module in modules for each in _containers(module)}
        self._never_written = set(map(id, _transformers.parametrized_in_passing(modules)))
        self._flags: list[tuple[Tensor, bool]] = []
        self._copies: dict[int, _Copy] = {}
        self._contents = [(each, self._mapped(self._noted, each)) for each in unique.values()]

    @staticmethod
    def _mapped(function: Any, container: Container) -> Container:
        kinds = (Tensor, torch.Generator)
        if isinstance(container, list):
            return [function(each) if isinstance(each, kinds) else each for each in container]
        return {key: function(each) if isinstance(each, kinds) else each for key, each in container.items()}

    def _noted(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return copy.copy(value)
        is_weight = isinstance(value, nn.Parameter)
        if is_weight:
            self._flags.append((value, value.requires_grad))
        is_plain = type(value) in (Tensor, nn.Parameter) and not value.grad_fn and not value.is_inference()
        if is_plain and id(value) not in self._never_written:
            is_cheap = value.numel() <= _SMALL or (
                not is_weight
                and value.layout == torch.strided
                and value.nbytes <= max(self._scale, _LARGE_BYTES)
            )
            self._copies[id(value)] = _Copy(
                value, value._version, value.detach().clone() if is_cheap else None
            )
        return detached(value)

    def settle(self) -> bool:
        """Call this once the code has run. False if it wrote to a tensor that was too large to copy."""
        is_whole = True
        for key, (tensor, version, values) in list(self._copies.items()):
            if tensor._version != version:
                is_whole = is_whole and values is not None
                continue
            # A write through `.data`, or by a kernel such as batch norm's, leaves the version as it was.
            is_small = values is not None and (values.numel() <= _SMALL or values.nbytes <= self._scale // 64)
            if not is_small or isinstance(tensor, nn.Parameter):
                del self._copies[key]
        return is_whole

    def is_outdated(self) -> bool:
        """Whether an attribute has another value since, or a tensor has been written to."""
        is_written = any(tensor._version != version for tensor, version, _ in self._copies.values())
        return is_written or not all(_is_equal(*each) for each in self._contents)

    def _as_it_was(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return copy.copy(value)
        if (found := self._copies.get(id(value))) is None or found.values is None:
            return value
        return found.values.clone().requires_grad_(value.requires_grad)

    def apply(self) -> None:
        """Tensors that were copied are replaced, not overwritten."""
        for weight, requires_grad in self._flags:
            if weight.requires_grad != requires_grad:
                weight.requires_grad_(requires_grad)
        for container, contents in self._contents:
            then: Any = self._mapped(self._as_it_was, contents)
            if id(container) in self._weight_tables:
                then |= _swapped_by_sharding(container, then)
            assign(container, then)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        flags = [(weight, weight.requires_grad) for weight, _ in self._flags]
        contents: list[tuple[Container, Any]] = [
            (container, _read(container)) for container, _ in self._contents
        ]
        try:
            self.apply()
            yield
        finally:
            for weight, requires_grad in flags:
                if weight.requires_grad != requires_grad:
                    weight.requires_grad_(requires_grad)
            for container, now in contents:
                if id(container) in self._weight_tables:
                    now |= _swapped_by_sharding(container, now)
                assign(container, now)
