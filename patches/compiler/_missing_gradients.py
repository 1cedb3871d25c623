"""Whether all that lies behind an autograd node can take `None` from it where it has always got zeros.

Eager would not run those nodes at all. We cannot cut the edges, so they run, and their hooks with them.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class _SkipsNone:
    """A tensor's hook that is not called without a gradient."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def _leaves(nodes: list[Any]) -> Iterator[torch.Tensor]:
    seen = set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf
            nodes += [earlier for earlier, _ in node.next_functions]


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_static_graph() -> bool:
    """Such a DDP model takes the parameters that got a gradient in its first step for those of every step.

    Nothing leads from a parameter to its model, so this is a slow search.
    """
    models = (
        (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
        if _is_distributed()
        else ()
    )
    return any(vars(model).get("static_graph") for model in models)


def _is_awaited(leaf: torch.Tensor) -> bool:
    """DeepSpeed counts its hooks' calls against the graph's leaves. Megatron's hook needs a gradient."""
    return bool(leaf._post_accumulate_grad_hooks and _is_distributed()) or hasattr(leaf, "main_grad")


def prepare_for_none(nodes: Sequence[Any], hook_tables: Sequence[dict[int, Any] | None]) -> bool:
    """False if zeros must stay. `hook_tables` are those of the computed tensors that the nodes belong to."""
    leaves = list(_leaves(list(nodes)))
    if any(map(_is_awaited, leaves)):
        return False
    for hooks in filter(None, [*hook_tables, *(leaf._backward_hooks for leaf in leaves)]):
        hooks.update({key: _SkipsNone(hook) for key, hook in hooks.items() if type(hook) is not _SkipsNone})
    return True
