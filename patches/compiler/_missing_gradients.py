"""Whether all that lies behind an autograd node can take `None` from it where it has always got zeros.

Eager would not run those nodes at all. We cannot cut the edges, so they run, and their hooks with them.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class _SkipsNone:
    """A leaf's hook that is not called without a gradient."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_static_graph() -> bool:
    """Such a DDP model takes the parameters that got a gradient in its first step for those of every step.

    Nothing leads from a parameter to its model, so this is a slow search.
    """
    objects = gc.get_objects() if _is_distributed() else ()
    return any(vars(x).get("static_graph") for x in objects if issubclass(type(x), DistributedDataParallel))


def _has_node_hooks(node: Any) -> bool:
    """Only a handle leads to a node's table of hooks."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _needs_gradient(node: Any) -> bool:
    """FSDP1, Megatron and a module's backward hooks sit on nodes."""
    if "compat_has_tensor_hook" in node.metadata or _has_node_hooks(node):
        return True
    if (leaf := getattr(node, "variable", None)) is None:
        return False
    # DeepSpeed and `register_multi_grad_hook` count their hooks' calls against the graph's leaves.
    homes = [getattr(hook, "__module__", None) for hook in (leaf._backward_hooks or {}).values()]
    return "torch.autograd.graph" in homes or bool(leaf._post_accumulate_grad_hooks and _is_distributed())


def prepare_for_none(first: Any, cleared: set[Any]) -> bool:
    """False if zeros must stay. `cleared` holds the nodes that are known to take `None`, and grows."""
    pending, seen = [first], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node not in cleared:
            if _needs_gradient(node):
                return False
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    for node in seen:
        if hasattr(node, "variable") and (hooks := node.variable._backward_hooks):
            hooks.update(
                {key: _SkipsNone(hook) for key, hook in hooks.items() if type(hook) is not _SkipsNone}
            )
    cleared |= seen
    return True
