"""What the gradient of each output of a Dynamo graph passes through, by its fake tensors' history."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

# The derivatives of these are infinite somewhere, and zero times that is NaN.
_STEEP = {
    f"{name}Backward0" for name in ("Sqrt", "Rsqrt", "Reciprocal", "Log", "Log2", "Log10", "Acos", "Asin")
}


@dataclass(frozen=True)
class Reach:
    """Parameters and steep ops by name, under the set of the outputs whose gradients get to them."""

    outputs: tuple[int, ...]
    parameters: dict[frozenset[int], list[str]]
    steep_ops: dict[frozenset[int], list[str]]


def only_from(names: dict[frozenset[int], list[str]], outputs: Collection[int]) -> list[str]:
    return sorted({name for sources, group in names.items() if sources.issubset(outputs) for name in group})


def _differentiable(node: Any) -> torch.Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and value.requires_grad else None


def _history(start: Any, stop_at: Collection[Any]) -> Iterator[Any]:
    seen, waiting = set(), [start]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen and step not in stop_at:
            seen.add(step)
            yield step
            waiting += [earlier for earlier, _ in step.next_functions]


def _is_steep(step: Any) -> bool:
    kind = type(step).__name__
    return kind in _STEEP or (kind == "DivBackward0" and step.next_functions[1][0] is not None)


def _name(node: Node) -> str:
    name = node.name.lower().removeprefix("l_").removeprefix("self_").strip("_")
    return name.removeprefix("modules_").replace("_modules_", ".").replace("_parameters_", ".")


def reach_of(graph: Graph) -> Reach | None:
    """None if no unused output could do harm, or if the history has gaps."""
    returned = graph.find_nodes(op="output")[0].args[0]
    values = map(_differentiable, returned if isinstance(returned, list | tuple) else ())
    ends = {place: value.grad_fn for place, value in enumerate(values) if value is not None and value.grad_fn}
    if len(ends) < 2:
        return None
    inputs = {
        node: x for node in graph.find_nodes(op="placeholder") if (x := _differentiable(node)) is not None
    }
    leaves = {id(value): node for node, value in inputs.items() if value.is_leaf}
    outside = {value.grad_fn for value in inputs.values()}
    sources: defaultdict[Any, set[int]] = defaultdict(set)
    for place, end in ends.items():
        for step in _history(end, outside):
            sources[step].add(place)
    reach = Reach(tuple(ends), {}, {})
    for step, places in sources.items():
        if (leaf := getattr(step, "variable", None)) is not None and id(leaf) not in leaves:
            return None
        if len(places) == len(ends):
            continue
        if isinstance(leaf, torch.nn.Parameter):
            reach.parameters.setdefault(frozenset(places), []).append(_name(leaves[id(leaf)]))
        elif _is_steep(step):
            name = type(step).__name__.removesuffix("Backward0").lower()
            reach.steep_ops.setdefault(frozenset(places), []).append(name)
    return reach if reach.parameters or reach.steep_ops else None
