"""The edit that stands in front of an operator's autograd kernel."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Each of these keys goes before torch's one for all devices, which so stays as it is.
_BACKENDS = ("CPU", "CUDA", "HPU", "MPS", "Meta", "NestedTensor", "PrivateUse1", "XLA", "XPU")


class _Original(NamedTuple):
    op: Any
    stock: Any
    keys: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock.call_boxed(self.keys, *args, **kwargs)

    def below_autograd(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(self.keys & torch._C._after_autograd_keyset, *args, **kwargs)


def _kernel(wrapper: Callable[..., Any], op: Any, stock: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper(_Original(op, stock, keys), *args, **kwargs)


class Registered:
    def __init__(self, name: str, wrapper: Callable[..., Any]) -> None:
        self._op = operator.attrgetter(name)(torch.ops)
        self._library = torch.library.Library(self._op.namespace, "IMPL")
        for key in (f"Autograd{backend}" for backend in _BACKENDS):
            stock = torch.library.get_kernel(self._op, key)
            self._library.impl(
                self._op, functools.partial(_kernel, wrapper, self._op, stock), key, with_keyset=True
            )
        self._op._dispatch_cache.clear()  # where tracing remembers which key serves
        self._ours = self._serving()

    def _serving(self) -> list[str]:
        table = torch._C._dispatch_dump(self._op.name()).splitlines()
        return [line for line in table if line.startswith("Autograd")]

    def in_force(self) -> bool:
        return self._serving() == self._ours

    def undo(self) -> None:
        self._library._destroy()
        self._op._dispatch_cache.clear()
