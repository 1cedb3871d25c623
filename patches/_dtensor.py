"""What the DTensor patches share: its caches, and its table of handlers, which see an op before it does."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from compat._engine.versions import torch_matches

Handler = Callable[[Any, Any, Any], Any]

# Context parallelism swaps in a copy of the table, and keeps the real one here.
_EXPERIMENTAL = "torch.distributed.tensor.experimental"
_BORROWERS = (f"{_EXPERIMENTAL}._attention", f"{_EXPERIMENTAL}._context_parallel._attention")
_KEPT_AS = ("existing_custom_ops", "exitsing_custom_ops")  # so spelled in 2.10

_ours: dict[Any, Handler] = {}


def dispatcher() -> Any:
    return sys.modules["torch.distributed.tensor._api"].DTensor._op_dispatcher


def never_compiled(handler: Callable[..., Any]) -> Any:
    """From 2.10 C++ calls the handlers, and after a graph break Dynamo would compile them."""
    return torch._disable_dynamo(handler) if torch_matches(">=2.10") else handler


def forget_earlier_decisions() -> None:
    """DTensor caches how it places each op, and would go on using what it chose under the other rules."""
    if not hasattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor"):
        return  # it is still being imported
    from torch.distributed.tensor import _redistribute

    # Both caches must go: a sharded embedding keeps its mask in a placement that the two share.
    _redistribute._gen_transform_infos.cache_clear()
    dispatcher().sharding_propagator.propagate_op_sharding.cache.cache_clear()
    if hasattr(torch._C, "_clear_DTensor_sharding_propagator_cache"):  # from 2.10, a second cache in C++
        torch._C._clear_DTensor_sharding_propagator_cache()


def _tables() -> list[dict[Any, Handler]]:
    kept = [getattr(sys.modules.get(module), name, None) for module in _BORROWERS for name in _KEPT_AS]
    return [dispatcher()._custom_op_handlers, *filter(None, kept)]


def add_handler(ops: Iterable[Any], handler: Handler) -> None:
    """An op that has a handler already keeps it."""
    _ours.update(dict.fromkeys(ops, handler))
    restore_handlers()


def restore_handlers() -> None:
    for table in _tables():
        for op, handler in _ours.copy().items():
            table.setdefault(op, handler)


def remove_handler(handler: Handler) -> None:
    ops = [op for op, ours in _ours.copy().items() if ours is handler]
    tables = _tables() if ops else []
    for op in ops:
        _ours.pop(op, None)
        for table in tables:
            if table.get(op) is handler:
                table.pop(op, None)


def run_unhandled(op: Any, args: Any, kwargs: Any) -> Any:
    """For a handler: what DTensor does without it. It has no entry point that passes over the table."""
    table = dispatcher()._custom_op_handlers
    table.pop(op, None)
    try:
        return op(*args, **kwargs)
    finally:
        if handler := _ours.get(op):
            table.setdefault(op, handler)
