"""Refuse a graph whose Python code does more than compute its result."""

from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.utils._pytree import tree_leaves

from compat.huggingface import _transformers
from compat.huggingface._compiled import differentiable_outputs
from compat.huggingface._plan import Obstacle, Way

# Code that counts its calls, or appends to a list, compiles again at each.
_MOST_GRAPHS_THAT_WRITE = 8


def _written() -> Iterator[int]:
    """The ids of the existing objects that the code which Dynamo has just traced writes to."""
    effects = InstructionTranslator.current_tx().output.side_effects
    for key, variable in effects.id_to_variable.items():
        existed = type(variable.mutation_type).__name__.endswith("Existing")
        is_reset = _transformers.is_traced_context_variable(vars(variable).get("value"))
        if existed and not is_reset and effects.is_modified(variable):
            yield key


def _with_contents(values: Any) -> set[int]:
    found = set()
    for value in values:
        contents = vars(value).values() if isinstance(value, nn.Module | UserDict) else ()
        found |= {id(value), *(id(each) for each in contents if isinstance(each, dict | list))}
    return found


class SideEffects:
    """Of the graphs of one function."""

    def __init__(self) -> None:
        self._graphs_that_write = 0

    def obstacle(
        self, graph: torch.fx.GraphModule, module: nn.Module, inputs: Sequence[Any], results: int
    ) -> Obstacle | None:
        """Call this from a backend. `results` counts the differentiable tensors that the function returns."""
        written = set(_written()) - _with_contents(inputs)
        if not written:
            return None
        if written <= _with_contents(module.modules()):
            return Obstacle("it changes its own attributes")
        self._graphs_that_write += 1
        # The gradient of an activation that leaves a graph on the side could not be seen.
        if differentiable_outputs(graph) > results or self._graphs_that_write > _MOST_GRAPHS_THAT_WRITE:
            return Obstacle(
                "code inside it writes to other objects, which a checkpoint would do twice", Way.AS_BEFORE
            )
        return None


def count_differentiable(values: Any) -> int:
    return len([each for each in tree_leaves(values) if isinstance(each, Tensor) and each.requires_grad])
