"""Count FLOPs: by torch's formulas, and by ours where it has none that holds on every release."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from compat._graph import hints, read


@functools.lru_cache(maxsize=1024)
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with _disable_current_modes():  # or it would be a fake tensor of one compilation
        return torch.empty(shape, dtype=dtype, device="meta")


def _stand_in(source: Node) -> Any:
    """A formula compares sizes, which for symbolic ones would add guards."""
    value = source.meta.get("val")
    if isinstance(value, torch.Tensor):
        return _blank(hints.shape(source), value.dtype)
    return hints.of(value) if isinstance(value, torch.SymInt) else value


def _formula(node: Node) -> Callable[..., int] | None:
    from torch.utils.flop_counter import flop_registry  # `register_flop_formula` adds to it

    return flop_registry.get(getattr(node.target, "overloadpacket", None))


def by_torch(node: Node) -> int:
    if not (formula := _formula(node)) or any(map(hints.has_unknown_size, [node, *node.all_input_nodes])):
        return 0
    args, kwargs = map_arg((node.args, node.kwargs), _stand_in)
    # A formula finds a result by its place, so one that is left out keeps its `None`.
    results = tree_map_only(
        torch.Tensor, lambda each: _blank(read.sizes(each, hints.of), each.dtype), node.meta.get("val")
    )
    return int(formula(*args, **kwargs, out_val=results))


def product(node: Node) -> int:
    """Of the first two operands. Where they are grouped, each row or column meets one group alone."""
    left, right = map(hints.shape, read.operands(node)[:2])
    if len(left) == 3 and len(right) == 2:
        return 2 * left[1] * math.prod(right)
    return 2 * math.prod(left) * right[-1]


def of_each_row(node: Node) -> int:
    """Of a linear layer whose weight is not among the operands."""
    return 2 * hints.numel(node) * hints.shape(read.operands(node)[0])[1]


def experts(node: Node) -> int:
    """Of their forward, which their backward runs again."""
    return hints.numel(read.argument(node, "index")) * read.argument(node, "flops_per_choice")


def experts_backward(node: Node) -> int:
    return experts(node) * (2 + any(read.argument(node, "are_trained")))


def mixer(node: Node) -> int:
    """Of its linear layers in the forward, which its backward runs again."""
    tokens = math.prod(hints.shape(read.argument(node, "hidden"))[:2])
    return tokens * json.loads(read.argument(node, "costs"))["flops_per_token"]


def mixer_backward(node: Node) -> int:
    return mixer(node) * (2 + bool(read.argument(node, "parameters")))


def _named(node: Node, *names: str) -> Any:
    """An argument by the first of these names, also of an op that functionalization has wrapped."""
    has_schema = isinstance(node.target, torch._ops.OpOverload)
    found = (read.argument(node, name) if has_schema else node.kwargs.get(name) for name in names)
    return next((value for value in found if value is not None), None)


def attention(node: Node, sequence_axis: int) -> int:
    """Two products forward and five backward, with no discount for a causal mask, as torch counts them."""
    query, key = _named(node, "query", "q"), _named(node, "key", "k")
    if not isinstance(query, Node) or not isinstance(key, Node):
        query, key = (read.operands(node) * 2)[:2]
    if read.rank(key) < -sequence_axis:
        return 0
    # Of packed sequences, the longest.
    longest = map_arg(_named(node, "max_k", "max_seqlen_k"), _stand_in)
    keys = longest if isinstance(longest, int) and longest else hints.shape(key)[sequence_axis]
    is_backward = "backward" in f"{node.target}{node.args[:1] if callable(node.args[0]) else ''}"
    return 2 * hints.numel(query) * keys * (5 if is_backward else 2)
