"""One partitioned parameter, as graphs and collectives see it."""

import itertools

import torch

from compat.zero3._deepspeed import Zero3Parameter

_keys = itertools.count()


class Weight(Zero3Parameter):
    """A graph's input is not the parameter but its anchor: a one-element leaf that holds a key.

    The key is data, so layers share compiled code, and the shard is looked up at run time, so
    DeepSpeed may move it. Gradients flow toward the anchor, which is how they reach `reduce`.
    """

    def __init__(self, param: torch.nn.Parameter, index: int) -> None:
        super().__init__(param)
        self.index = index  # the same on every rank
        self.key = next(_keys)  # unique among this process's engines
        with torch.inference_mode(False):
            self._frozen = torch.tensor([self.key], dtype=torch.float64, device="cpu")
            self._trainable = self._frozen.clone().requires_grad_()
            self._accumulator = torch.autograd.graph.get_gradient_edge(self._trainable).node
        self.follow_requires_grad()

    def follow_requires_grad(self) -> None:
        self.anchor = self._trainable if self.param.requires_grad else self._frozen

    @property
    def shard_version(self) -> int:
        shard = self.shard
        return 0 if shard.is_inference() else int(shard._version)

    def accumulates(self) -> bool:
        """False under `autograd.grad`, where a compiled backward computes weight gradients unasked."""
        in_backward = torch._C._current_graph_task_id() != -1
        return in_backward and torch._C._will_engine_execute_node(self._accumulator)
