"""Compile again when a parameter is unfrozen, cast or resized in place.

Dynamo skips the guards of a module's parameters while its dict of them holds the same objects.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import install_guard


def _add_guard(builder: Any, guard: Any, traced: dict[str, object]) -> None:
    code = [f"{builder.arg_ref(guard)}.{name} == {value}" for name, value in traced.items()]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def guard_parameters(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Call this from a backend."""
    for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(value, torch.nn.Parameter):
            traced = {"requires_grad": value.requires_grad, "dtype": value.dtype, "shape": (*value.shape,)}
            install_guard(node._dynamo_source.make_guard(functools.partial(_add_guard, traced=traced)))
