"""Check the constants that Inductor's attention patterns match without looking."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from compat._graph import hints, read

_SCALE_NAMES = ("inv_scale", "inv_scale_factor", "scale_factor")
# Added to a score or put in its place, this leaves no weight after the softmax.
_MASKED = -1e4


def _swapped(rank: int, first: int, second: int) -> list[int]:
    dims = list(range(rank))
    dims[first], dims[second] = dims[second], dims[first]
    return dims


class _Match:
    def __init__(self, match: Any) -> None:
        self.inputs: dict[str, Any] = match.kwargs
        self.nodes: list[Node] = sorted(set(match.nodes))
        # A training pattern has the backward's matmuls too, which follow from these.
        self.scores, self.result = [node for node in self.nodes if read.op_name(node) == "bmm"][:2]
        outside = {source for node in self.nodes for source in node.all_input_nodes} - set(self.nodes)
        self.forward = read.ancestors([self.result], stop_at=outside)

    def find(self, *names: str) -> list[Node]:
        return [node for node in self.nodes if node in self.forward and read.op_name(node) in names]

    def permutations(self, operand: Any) -> list[list[int]]:
        """Those between an input of the pattern and this operand of a matmul, in order."""
        if operand not in self.forward:
            return []
        earlier = self.permutations(operand.args[0])
        if read.op_name(operand) != "permute":
            return earlier
        return [*earlier, [dim % read.rank(operand) for dim in operand.args[1]]]

    def has_usual_layout(self) -> bool:
        query, key = map(self.permutations, self.scores.args)
        value = self.permutations(self.result.args[1])
        splits_heads = [*query, *key[:-1], *value]
        return all(len(dims) > 2 and dims == _swapped(len(dims), 1, 2) for dims in splits_heads) and all(
            dims == _swapped(len(dims), -1, -2) for dims in key[-1:]
        )

    def normalizes_over_keys(self) -> bool:
        return all(self._is_over_keys(node.args[0], node.args[1]) for node in self.find("amax", "sum"))

    def _is_over_keys(self, scores: Any, dims: Any) -> bool:
        is_last = isinstance(dims, Sequence) and list(dims) in ([-1], [read.rank(scores) - 1])
        return is_last and hints.shape(scores)[-1] == hints.shape(self.scores)[-1]

    def keeps_scale(self) -> bool:
        if given := [self.inputs[name] for name in _SCALE_NAMES if name in self.inputs]:
            return not any(isinstance(scale, Node) and read.tensors(scale) for scale in given)
        divisors = [node.args[1] for node in self.find("div") if node.args[1] not in self.find("sum")]
        return all(map(self._is_default_divisor, divisors))

    def _is_default_divisor(self, divisor: Any) -> bool:
        """Without a scale among its inputs, a pattern's replacement divides by the root of the head size."""
        head, tolerance = self.inputs["query"].meta["val"].shape[-1], 1e-5
        if isinstance(divisor, Node) and read.op_name(divisor) == "full":
            head = self.inputs["value"].meta["val"].shape[-1]
            if read.is_float(divisor):
                tolerance = max(tolerance, torch.finfo(divisor.meta["val"].dtype).eps / 2)
            divisor = divisor.args[1]
        if isinstance(divisor, Node):
            divisor = divisor.meta["val"]
        if isinstance(divisor, torch.SymFloat | torch.SymInt):
            is_of_head = isinstance(head, torch.SymInt) and (
                divisor.node.expr.free_symbols <= head.node.expr.free_symbols
            )
            if not (is_of_head or divisor.node.expr.is_number):
                return False
            divisor = divisor.node.hint
        if not isinstance(divisor, int | float):
            return False
        size = hints.of(head)
        # For a symbolic size, the comparison becomes a guard.
        return math.isclose(divisor, math.sqrt(size), rel_tol=tolerance) and bool(head == size)

    def masks_as_usual(self) -> bool:
        tests = [node for node in self.find("eq") if node.args[0] is self.inputs.get("attn_mask")]
        per_key = [view for view in self.find("view") if view.args[0] in tests]
        before_softmax = read.ancestors(self.find("amax"), stop_at=set(self.scores.all_input_nodes))
        fills = [
            operand.args[1]
            for node in self.find("where")
            for operand in node.all_input_nodes[1:]
            if node in before_softmax and operand in self.find("full")
        ]
        return (
            all(node.args[1] == 0 for node in tests)
            and all(hints.shape(view)[1:-1] == (1, 1) for view in per_key)
            and all(isinstance(fill, int | float) and fill <= _MASKED for fill in fills)
            and all(node.kwargs.get("alpha", 1) == 1 for node in self.find("add"))
            and self._masks_each_head()
        )

    def _masks_each_head(self) -> bool:
        """One pattern merges batch and heads, and may split them in any way to add its mask."""
        adds = [node for node in self.find("add") if node.args[1] is self.inputs.get("attention_mask")]
        return all(hints.shape(add)[:-1] == hints.shape(self.inputs["query"])[:-1] for add in adds)


def what_would_change(match: Any) -> str:
    """What the fused attention would compute differently from the matched nodes. Empty if nothing."""
    if sum(read.op_name(node) == "bmm" for node in set(match.nodes)) < 2:
        return ""  # another library's pattern
    found = _Match(match)
    checks = {
        "layout": found.has_usual_layout,
        "softmax axis": found.normalizes_over_keys,
        "mask": found.masks_as_usual,
        "scale": found.keeps_scale,
    }
    return next((name for name, holds in checks.items() if not holds()), "")
