"""With `activation_memory_budget` below 1, compiled code that has dropout gives wrong gradients.

The partitioner meets the budget by recomputing ops, random ones among them, and replays the generator only
inside checkpointed regions. The backward then draws other masks than the forward did.

We let whatever policy is in force choose, and then also save each random result that its backward would have
drawn again. So this holds for a replaced `solve_min_cut` too, such as that of DeepSpeed's
`register_long_context_checkpointing`. A choice that redraws nothing is unchanged.

- The saved results come on top of the budget. Under Inductor they are only the seeds.
- An op counts as random if it has the tag `torch.Tag.nondeterministic_seeded` or a `dropout_p` argument, and
  its dropout is not zero. Nothing else shows that a custom op is random, so give that tag to one of your own.
"""

from collections.abc import Callable
from typing import Any, cast

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _also_save_random_results(
    original: Callable[..., Any], joint_graph: Any, node_info: Any, *args: Any, **kwargs: Any
) -> Any:
    from torch._functorch.partitioners import must_recompute

    from compat._graph.read import ancestors, is_seeded
    from compat.patches.compiler._random_nodes import draws_random_numbers, results_to_save

    saved = original(joint_graph, node_info, *args, **kwargs)
    backward_roots = [node for node in node_info.required_bw_nodes if node.op != "output"]
    forward = ancestors([*node_info.required_fw_nodes, *saved])
    backward = ancestors(backward_roots, stop_at=saved)
    # Last to first: saving a later draw may leave the backward with no use for an earlier one.
    for node in reversed(joint_graph.nodes):
        replayed_by_torch = must_recompute(node) and is_seeded(node.target)
        if node in backward and node in forward and not replayed_by_torch and draws_random_numbers(node):
            saved = [*saved, *results_to_save(node, backward)]
            backward = ancestors(backward_roots, stop_at=saved)
    return saved


def _dropout(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.dropout(x, 0.5)


def _probe() -> dict[str, int]:
    from torch._functorch import config

    x = torch.ones(256, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        y = torch.compile(_dropout, backend="aot_eager_decomp_partition")(x)
        y.sum().backward()
    return {"wrong gradient entries": int(y.ne(cast(torch.Tensor, x.grad)).sum())}


PATCH = Patch(
    name="budget_rng",
    summary="With activation_memory_budget below 1, backward draws new dropout masks",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/190758",
    edits=(
        Wrap(
            "torch._functorch.partitioners:choose_saved_values_set", _also_save_random_results, in_place=True
        ),
    ),
    probe=Probe(_probe, {"wrong gradient entries": 0}),
    changes_compiled_code=True,
)
