"""Whether all that lies behind an autograd node can take `None` from it where it has always got zeros.

Eager would not run those nodes at all. We cannot cut the edges, so they run, and their hooks with them.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from compat._engine import registry
from compat._engine.report import State


class _SkipsNone:
    """A leaf's hook that is not called without a gradient."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Reducers:
    """Which leaves may lack a gradient on one rank, since the code that reduces them is known to allow it.

    Other code, such as ZeRO, a pipeline or the job's own all-reduce, may count on the same tensors from each
    rank.
    """

    def take_none(self, leaf: torch.Tensor) -> bool:
        if not _is_distributed():
            return True
        # A static graph takes the parameters that got a gradient in its first step for those of every step.
        has_static_graph, tolerated = self._search
        return not has_static_graph and (dist.get_world_size() == 1 or leaf in tolerated)

    @functools.cached_property
    def _search(self) -> tuple[bool, WeakIdKeyDictionary]:
        """Nothing leads from a parameter to its model, so this is slow."""
        objects = gc.get_objects()
        models = [vars(x) for x in objects if issubclass(type(x), DistributedDataParallel)]
        leaves = [leaf for model in models for leaf in model.get("_module_parameters", ())]
        if registry.status()["fsdp_experts_by_rank"].state is State.APPLIED:
            sharded = [x for x in objects if type(x).__name__ == "FSDPParam"]
            leaves += [each._unsharded_param for each in sharded if hasattr(each, "_unsharded_param")]
        tolerated = WeakIdKeyDictionary()
        tolerated.update((leaf, None) for leaf in leaves)
        return any(model.get("static_graph") for model in models), tolerated


def _has_node_hooks(node: Any) -> bool:
    """Only a handle leads to a node's table of hooks."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _needs_gradient(node: Any, reducers: Reducers) -> bool:
    """FSDP1, Megatron and a module's backward hooks sit on nodes."""
    if "compat_has_tensor_hook" in node.metadata or _has_node_hooks(node):
        return True
    if (leaf := getattr(node, "variable", None)) is None:
        return False
    if not reducers.take_none(leaf):
        return True
    # DeepSpeed and `register_multi_grad_hook` count their hooks' calls against the graph's leaves.
    homes = [getattr(hook, "__module__", None) for hook in (leaf._backward_hooks or {}).values()]
    return "torch.autograd.graph" in homes or bool(leaf._post_accumulate_grad_hooks and _is_distributed())


def prepare_for_none(first: Any, cleared: set[Any], reducers: Reducers) -> bool:
    """False if zeros must stay. `cleared` holds the nodes that are known to take `None`, and grows."""
    pending, seen = [first], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and node not in cleared:
            if _needs_gradient(node, reducers):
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
