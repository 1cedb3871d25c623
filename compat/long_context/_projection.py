"""Plan a model without running it."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils._pytree import tree_leaves

from compat._engine import registry
from compat._engine.declaration import parse_options
from compat._engine.registry import edits_in_force
from compat._shadow import shadow
from compat.long_context._save import hooks
from compat.long_context.plan import Plan


class _Planned(Exception):
    """Stops the compilation once the plan is known."""


def project(
    model: torch.nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Plan:
    """The plan that `min_cut` with these options would make for `model(*args, **kwargs)` under Inductor.

    Nothing is computed, so the model and its inputs may be fake tensors. The model is traced as one graph.
    """
    from torch._functorch.aot_autograd import aot_function
    from torch._inductor.decomposition import select_decomp_table

    from compat.long_context import _planner
    from compat.long_context._save.partitioner import Partitioner

    parsed = parse_options(registry.lookup("min_cut"), options)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            "build the model under FakeTensorMode: on the meta device, attention takes another path"
        )
    partitioners = importlib.import_module(hooks.PARTITIONERS)

    def plan_and_stop(joint: GraphModule, *inputs: Any, **settings: Any) -> None:
        partition = functools.partial(
            partitioners.min_cut_rematerialization_partition, joint, *inputs, **settings
        )
        partitioner = Partitioner(joint, partition, settings["num_fwd_outputs"])
        raise _Planned(_planner.choose(parsed, partitioner, fused=True).plan)

    def call(state: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results = tree_leaves(torch.func.functional_call(model, state, args, kwargs))
        return [each for each in results if isinstance(each, torch.Tensor)]  # and no cache of keys

    def refuse(*_: Any) -> None:
        raise ValueError("there is no backward to plan: no output of the model requires a gradient")

    try:
        traced = aot_function(call, refuse, partition_fn=plan_and_stop, decompositions=select_decomp_table())
        # As under Dynamo, no Python is generated for graphs that never run.
        # Libraries ask this before they read a tensor's values, as transformers does those of a mask.
        as_if_compiling = shadow(torch.compiler, "is_compiling", lambda: True)
        with (
            edits_in_force("min_cut", parsed),
            torch.enable_grad(),
            _use_lazy_graph_module(True),
            as_if_compiling,
        ):
            traced(
                {**dict(model.named_parameters()), **dict(model.named_buffers())},
                tuple(args),
                dict(kwargs or {}),
            )
    except _Planned as planned:
        plan: Plan = planned.args[0]
    return plan
