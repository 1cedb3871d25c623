"""One partitioned parameter, as graphs and collectives see it."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

if TYPE_CHECKING:
    from compat.zero3._runtime import Runtime

_keys = itertools.count()
_by_key: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


class Weight:
    """A graph's input is not the parameter but its anchor: a one-element leaf that holds a key.

    The key is data, so layers share compiled code, and the shard is looked up at run time, so
    DeepSpeed may move it. Gradients flow toward the anchor, which is how they reach `reduce`.
    """

    def __init__(self, param: Any, index: int, runtime: "Runtime") -> None:
        self.param = param
        self.index = index  # the same on every rank
        self.runtime = runtime
        self.shape = torch.Size(param.ds_shape)
        self.numel: int = param.ds_numel
        self.shard_numel: int = param.ds_tensor.ds_numel
        self.dtype: torch.dtype = param.dtype
        self.device: torch.device = param.device
        key = next(_keys)
        _by_key[key] = self
        with torch.inference_mode(False):
            self._frozen = torch.tensor([key], dtype=torch.float64, device="cpu")
            self._trainable = self._frozen.clone().requires_grad_()
            self._accumulator = torch.autograd.graph.get_gradient_edge(self._trainable).node
        self.follow_requires_grad()

    @staticmethod
    def of(anchor: torch.Tensor) -> "Weight":
        weight = _by_key.get(int(anchor.item()))
        if weight is None:
            raise RuntimeError("this graph's ZeRO-3 engine no longer exists")
        return weight

    def follow_requires_grad(self) -> None:
        self.anchor = self._trainable if self.param.requires_grad else self._frozen

    @property
    def resident(self) -> bool:
        """Whether DeepSpeed holds it whole: it is persistent, or inside `GatheredParameters`."""
        return bool(self.param.ds_status is ZeroParamStatus.AVAILABLE)

    @property
    def partitioned(self) -> bool:
        return bool(self.param.ds_status is ZeroParamStatus.NOT_AVAILABLE)

    @property
    def shard_version(self) -> int:
        shard = self.param.ds_tensor
        return 0 if shard.is_inference() else int(shard._version)

    def make_resident(self, whole: torch.Tensor) -> None:
        self.param.data = whole
        self.param.ds_status = ZeroParamStatus.AVAILABLE

    def accumulates(self) -> bool:
        """False under `autograd.grad`, where a compiled backward computes weight gradients unasked."""
        in_backward = torch._C._current_graph_task_id() != -1
        return in_backward and torch._C._will_engine_execute_node(self._accumulator)
