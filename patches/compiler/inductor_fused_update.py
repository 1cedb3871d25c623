"""Under Inductor, a tensor shifted or transposed in place repeats its rows, or a read sees a later update.

`queue[1:] = queue[:-1] * decay` and `x.copy_(x.t() + 1)` need two loops: one that reads and one that writes.
Up to 2.9, the scheduler drops that dependency as redundant, since the second loop also reads the first one's
result. Its next round of fusion then joins them, and each row is made from the row that was just written.
Torch 2.6 does not even make two loops of `queue[rows] = queue[:-1] * decay`.

Up to 2.11, the CPU backend also loses such dependencies of a loop that it reshapes for a fusion. An update
such as `codes.div_(codes.norm(dim=1, keepdim=True))` may then run before an earlier `codes.mean(0)`.

We keep the two loops apart unless they touch the same entries, and put back the dependencies that the CPU
backend loses.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _reads_other_entries(reader: Any, writer: Any, order: Any) -> bool:
    from torch._inductor.dependencies import MemoryDep

    def entries(accesses: Any, name: str) -> list[Any]:
        return [each.normalize() for each in accesses if each.name == name and isinstance(each, MemoryDep)]

    updated = writer.scheduler.mutation_real_name[order.mutating_buf]
    return any(
        read.index != write.index or write.is_indirect()
        for read in entries(reader.read_writes.reads, updated)
        for write in entries(writer.read_writes.writes, order.mutating_buf)
    )


def _keep_order(original: Callable[..., None], node: Any, name_to_fused_node: Any, name_to_buf: Any) -> None:
    from torch._inductor.dependencies import WeakDep

    orders = [dependency for dependency in node.unmet_dependencies if isinstance(dependency, WeakDep)]
    original(node, name_to_fused_node, name_to_buf)
    for order in orders:
        if order not in node.unmet_dependencies:
            reader = name_to_fused_node[name_to_buf[order.name].defining_op.get_name()]
            if reader is not node and _reads_other_entries(reader, node, order):
                node.set_read_writes(node.read_writes.with_read(order))


def _keep_order_of_reshaped(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from torch._inductor.dependencies import MemoryDep

    before = list(self.read_writes.reads)
    original(self, *args, **kwargs)
    # A tensor has a new name after each update, and a read of that name waits for the update.
    first_names = self.scheduler.mutation_real_name
    versions = [read.name for read in before if isinstance(read, MemoryDep) and read.name in first_names]
    accesses = self.read_writes.rename({first_names[name]: name for name in versions})
    for read in before:
        if not isinstance(read, MemoryDep):
            accesses = accesses.with_read(read)
    self.set_read_writes(accesses)


def _compute_values_first(
    original: Callable[..., Any], self: Any, indices: Any, values: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.maybe_get_name() in values.get_read_names():
        values.realize()
    return original(self, indices, values, *args, **kwargs)


def _age(queue: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    queue[1:] = queue[:-1] * 2
    return other.sin(), other.cos()  # a first fusion, after which the scheduler looks for more


def _normalize(totals: torch.Tensor, rows: torch.Tensor) -> None:
    columns = rows.sum(0)
    rows.div_(rows.sum(1, keepdim=True))
    totals.copy_(columns.flip(0) + totals)


def _probe() -> torch.Tensor:
    from compat.patches.compiler._inductor_probe import require_compiler

    require_compiler()
    queue, totals = torch.ones(4), torch.ones(8)
    torch.compile(_age)(queue, torch.ones(64))
    torch.compile(_normalize)(totals, torch.ones(8, 8))
    return torch.cat([queue, totals[:1]])


PATCH = Patch(
    name="inductor_fused_update",
    summary="Inductor updates a tensor in place before it has read the old values",
    range=">=2.6,<2.12",
    edits=(
        Wrap("torch._inductor.scheduler:_prune_redundant_deps", _keep_order, range="<2.10"),
        Wrap("torch._inductor.scheduler:SchedulerNode.recompute_size_and_body", _keep_order_of_reshaped),
        Wrap("torch._inductor.lowering:index_put_impl_", _compute_values_first, range="<2.7"),
    ),
    probe=Probe(_probe, [1.0, 2.0, 2.0, 2.0, 9.0]),
    changes_compiled_code=True,
)
