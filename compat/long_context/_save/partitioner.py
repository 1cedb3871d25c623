"""Run torch's partitioner on one joint graph: as it is, or with our verdicts."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from compat.long_context._save import exposed, masks, policy, verdict
from compat.long_context._save.hooks import CHOOSER, output_of
from compat.long_context._save.verdict import Verdict


class Graphs(NamedTuple):
    forward: GraphModule
    backward: GraphModule


class Question(NamedTuple):
    """What torch's partitioner set out to solve."""

    forward: list[Node]
    memory_budget: float


@dataclass(frozen=True)
class Partitioner:
    joint: GraphModule
    # Calls torch's partitioner on `joint`.
    partition: Callable[[], tuple[GraphModule, GraphModule]]
    # How many of the joint graph's outputs are the forward's.
    result_count: int

    def _run(self, choose: Callable[..., list[Node]]) -> Graphs:
        output = output_of(self.joint.graph)
        output.meta[CHOOSER] = choose
        try:
            return Graphs(*self.partition())
        finally:
            for node in (output, output_of(self.joint.graph)):
                node.meta.pop(CHOOSER, None)

    def as_in_stock(self) -> tuple[Graphs, Question | None]:
        """A graph with no backward poses no question. Its nodes are those that `joint` has from now on."""
        asked: list[Question] = []

        def listen(graph: Graph, is_forward: Callable[[Node], bool], budget: float, solve: Any) -> Any:
            asked.append(Question(list(filter(is_forward, graph.nodes)), budget))
            return solve()

        return self._run(listen), next(iter(asked), None)

    def with_verdicts(self, verdicts: Mapping[Node, Verdict]) -> Graphs:
        original = self.joint.graph
        self.joint.graph = copy.deepcopy(original)  # a choice adds nodes
        try:
            for node, twin in zip(original.nodes, self.joint.graph.nodes, strict=True):
                if node in verdicts:
                    twin.meta[verdict.KEY] = verdicts[node]
            graphs = self._run(self._choose)
        finally:
            self.joint.graph = original
        masks.pack_saved_masks(*graphs, self.result_count)
        return graphs

    def _choose(self, graph: Graph, is_forward: Any, budget: float, solve: Callable[[], Any]) -> list[Node]:
        # These two bans keep Inductor's kernels small, and would save several values per block.
        with torch._functorch.config.patch(
            ban_recompute_used_far_apart=False, ban_recompute_long_fusible_chains=False
        ):
            saved = solve()
        verdicts = {node: node.meta.pop(verdict.KEY) for node in graph.nodes if verdict.KEY in node.meta}
        copied = [node for node, each in verdicts.items() if each is Verdict.COPY]
        saved = policy.narrowed(policy.before_padding(saved, verdicts), verdicts)
        saved = policy.drop_redundant(saved, verdicts)
        return exposed.save_copies(saved, copied, self.result_count)
