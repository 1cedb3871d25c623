"""Compile again when a parameter or a buffer is unfrozen, cast or laid out anew in place.

Dynamo skips the guards of a module's tensors while its dict of them holds the same objects.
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
        is_parameter = isinstance(value, torch.nn.Parameter)
        if is_parameter or (isinstance(value, torch.Tensor) and "_buffers_" in node.name):
            traced = {"requires_grad": value.requires_grad, "dtype": value.dtype}
            if is_parameter:  # a buffer's sizes may vary in one graph
                traced |= {"shape": (*value.shape,), "stride()": value.stride()}
            install_guard(node._dynamo_source.make_guard(functools.partial(_add_guard, traced=traced)))
