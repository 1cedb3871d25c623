"""A graph recompiles when a DeepSpeed ZeRO-3 parameter is gathered or released.

Dynamo guards on a tensor's real size, which flips between `(0,)` and `ds_shape`. For a parameter that
`fake_tensor` traced at full shape, we swap that one check for one that holds in both states. It leaves out
`ds_id`, so that equal blocks share a graph.
"""

import ast
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Splice
from compat._engine.errors import Mismatch
from compat._engine.versions import torch_matches
from compat.patches.compiler._partitioned import TracedAtFullShape, full_form, released_parameter


def _reroute_size_check(tree: ast.FunctionDef, hook: str) -> None:
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "guard_manager.add_tensor_match_guard"
    ]
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if len(calls) != 1 or not names >= {"guard", "metadata"}:
        raise Mismatch(
            "one call of guard_manager.add_tensor_match_guard, and the variables guard and metadata",
            f"{len(calls)} calls and {sorted(names & {'guard', 'metadata'})}",
        )
    calls[0].func = ast.Name(hook)
    calls[0].args[:0] = [ast.Name("guard_manager"), ast.Name("guard"), ast.Name("metadata")]


def _add_guard(manager: Any, guard: Any, record: Any, /, *args: Any, **kwargs: Any) -> None:
    if not isinstance(record, TracedAtFullShape):
        manager.add_tensor_match_guard(*args, **kwargs)
        return
    form = record.form
    description = [f"{guard.name} is a ZeRO-3 parameter with {form}"]
    user_stack = [guard.user_stack] if torch_matches(">=2.11") else []
    manager.add_lambda_guard(lambda tensor: full_form(tensor) == form, description, *user_stack)


def _probe() -> int:
    graphs = []

    def count_graphs(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    count_rows = torch.compile(lambda x, weight: x * weight.shape[0], backend=count_graphs)
    weight = released_parameter(3, 2)
    for data in (torch.empty(0), torch.ones(3, 2), torch.empty(0)):
        weight.data = data
        count_rows(torch.ones(()), weight)
    return len(graphs)


PATCH = Patch(
    name="fake_tensor_guards",
    summary="A graph recompiles when a ZeRO-3 parameter is gathered or released",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/115484",
    edits=(Splice("torch._dynamo.guards:GuardBuilder.TENSOR_MATCH", _reroute_size_check, _add_guard),),
    probe=Probe(_probe, 1),
    probe_needs=("fake_tensor",),
    changes_compiled_code=True,
)
