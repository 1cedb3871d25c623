"""End the first iteration of DDP with a static graph, where torch would end it too early or never.

In that iteration the reducer only counts how often each parameter gets a gradient. Torch ends it, by
averaging all gradients at once, after the first backward through an output that it knows.

A backward that torch misses may be one rank's alone, and one that it sees may follow. So we end the iteration
only when no output is left to differentiate, or else when an optimizer is about to use the gradients.

If a microbatch under `no_sync` or a warm-up comes first, we keep its counts and mute the reducer. The
iteration then ends when a backward that syncs has met those counts.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from compat._engine.outcomes import mattered
from compat.patches.data_parallel._hidden_outputs import UsableOutputs, hidden_tensors, producers


def _after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    """It shows the changes that a version counter misses, such as a gradient scaler's."""
    values = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    return torch.linalg.vector_norm(
        values, dtype=torch.promote_types(values.dtype, torch.float32)
    ).nan_to_num()


def _note_missed() -> None:
    mattered("ddp_dataclass_output", "DDP missed the first backward, and would not have averaged it")


def _missed_error(consequence: str) -> RuntimeError:
    return RuntimeError(
        "ddp_dataclass_output: with static_graph=True, DDP did not see the first backward, and "
        f"{consequence}. Return the tensors that the loss comes from in a plain tuple, list or dict"
    )


class FirstIteration:
    def __init__(self, ddp: Any) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self._parameters = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
        with torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in self._parameters]
        self._hooks = [
            node.register_hook(functools.partial(self._at_parameter, place))
            for place, node in enumerate(nodes)
        ]
        self._reducer = weakref.ref(ddp.reducer)
        self._finalizer = weakref.finalize(ddp, self.stop)
        self._outputs = UsableOutputs()
        self.syncs = False
        # By place, the gradients that have come since the last forward, and those that the reducer counted.
        self._arrived: collections.Counter[int] = collections.Counter()
        self._counted: collections.Counter[int] | None = None
        # By place, the norm of each gradient that should have been averaged.
        self._unaveraged: dict[int, torch.Tensor] = {}
        self._sparse: set[int] = set()
        self._weights_may_differ = self._was_seen = False

    @property
    def is_muted(self) -> bool:
        return self._counted is not None

    def after_forward(self) -> None:
        """A second call for the same forward changes nothing."""
        syncs = self._ddp.require_forward_param_sync  # set when torch has prepared the reducer
        if self._arrived and (syncs or not self.syncs or not self._are_gradients_untouched()):
            self._weights_may_differ |= bool(self._unaveraged)
            # Torch gets by with one backward that it misses, if that reached every parameter.
            if not self._was_seen and (self.is_muted or len(self._arrived) < len(self._parameters)):
                _note_missed()
            self._stop_counting()
            self.syncs = False
        if self._ddp._static_graph_delay_allreduce_enqueued:
            if syncs:
                self._ddp.reducer.prepare_for_backward([])
            return
        self.syncs |= syncs
        if self.is_muted:
            self._ddp.reducer._reset_state()

    def watch_hidden_outputs(self, leaves: tuple[Any, ...]) -> None:
        if self.syncs and not self.is_muted and (hidden := producers(hidden_tensors(leaves))):
            self._outputs.add(hidden | producers(leaves))
            for node in hidden:
                node.register_prehook(self._at_hidden_output)

    def _at_hidden_output(self, gradients: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and self._hooks:
            _after_this_backward(self._end_if_no_output_is_left)

    def _end_if_no_output_is_left(self) -> None:
        if self._hooks and self._unaveraged and not self._outputs and not self.is_muted:
            self._end()
            _note_missed()

    def at_partial_backward(self) -> None:
        """For `autograd.grad` or a backward with `inputs`, which need not reach any parameter."""
        before = self._arrived.total()

        def end_if_reached() -> None:
            if self._arrived.total() == before:
                mattered("ddp_dataclass_output", "DDP would have learned a graph without any parameter")
            elif self._hooks and not self.is_muted:
                self._finish_seen_backward()

        _after_this_backward(end_if_reached)

    def at_unprepared_backward(self) -> None:
        """For a backward that torch sees, and for whose forward it did not prepare the reducer."""
        self._was_seen = True
        # A pipeline stage prepares the reducer itself, and runs its last backward outside `no_sync`.
        if self._ddp.require_backward_grad_sync and not self.syncs and torch.autograd._is_checkpoint_valid():
            self.syncs = True
            if self.is_muted:
                self._arrived.clear()
                self._ddp.reducer._reset_state()
        if not self.is_muted:
            _after_this_backward(self._finish_seen_backward)

    def _finish_seen_backward(self) -> None:
        if self._hooks and self._arrived and not self.is_muted:
            if self.syncs:
                self._end()
            else:
                self._stop_counting()

    def _at_parameter(self, place: int, *gradients: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or self._ddp._static_graph_delay_allreduce_enqueued:
            return
        self._arrived[place] += 1
        gradient = self._parameters[place].grad
        if gradient is not None and gradient.is_sparse:
            self._sparse.add(place)
        if self.syncs and gradient is not None:
            self._unaveraged[place] = _norm(gradient)
            _watch_steps()
        counted = self._counted
        if self.syncs and counted and self._arrived[place] == counted[place] and self._arrived >= counted:
            _after_this_backward(self._end)

    def _stop_counting(self) -> None:
        if self._ddp.find_unused_parameters:  # muting would make the reducer forget which were used
            self._end()
            return
        self._counted = self._counted or self._arrived
        self._arrived, self._unaveraged = collections.Counter(), {}
        self._ddp.reducer._reset_state()

    def _are_gradients_untouched(self) -> bool:
        gradients = [(self._parameters[place].grad, norm) for place, norm in self._unaveraged.items()]
        return all(
            gradient is not None and torch.equal(_norm(gradient), norm) for gradient, norm in gradients
        )

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        pending = {id(self._parameters[place]) for place in self._unaveraged}
        stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if self._ddp.process_group.size() == 1 or pending.isdisjoint(map(id, stepped)):
            return
        # A gradient scaler tells a fused optimizer whether this rank's own gradients are finite.
        if not self._are_gradients_untouched() or hasattr(optimizer, "found_inf"):
            raise _missed_error("its gradients were changed before they could be averaged")
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        # Another optimizer's backward may be still to come, and the reducer would never average that.
        if any(id(p) not in held and p.requires_grad and p.grad is None for p in self._parameters):
            raise _missed_error("an optimizer steps a part of the model before the rest has gradients")
        self._end()
        _note_missed()

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._unaveraged = [], {}
        self._finalizer.detach()
        if (reducer := self._reducer()) is not None:
            _iterations.pop(reducer, None)

    def _end(self) -> None:
        if not self._hooks:
            return
        self.stop()
        # The reducer insists on a gradient for each parameter that it has counted.
        cleared = [place for place in self._counted or self._arrived if self._parameters[place].grad is None]
        for place in cleared:
            zeros = torch.zeros_like(self._parameters[place])
            self._parameters[place].grad = zeros.to_sparse(1) if place in self._sparse else zeros
        self._ddp._static_graph_delay_allreduce_enqueued = True
        self._ddp.reducer.prepare_for_backward([])
        self._ddp.reducer._delay_all_reduce()
        for place in cleared:
            self._parameters[place].grad = None
        if self._weights_may_differ:
            self._check_weights()

    @torch.no_grad()
    def _check_weights(self) -> None:
        """A warm-up leaves them alike. An update by hand or in a closure does not."""
        group = self._ddp.process_group
        differ = torch.zeros(1, dtype=torch.uint8, device=self._parameters[0].device)
        for parameter in self._parameters:
            first = parameter.clone(memory_format=torch.contiguous_format)
            dist.broadcast(first, dist.get_global_rank(group, 0), group)
            differ |= not torch.allclose(first, parameter, rtol=0, atol=0, equal_nan=True)
        dist.all_reduce(differ, dist.ReduceOp.MAX, group)
        if differ:
            raise _missed_error("the ranks have updated their weights with different gradients")


# By reducer, since a copy of a DDP module gets a new one and learns the graph anew.
_iterations: "weakref.WeakKeyDictionary[Any, FirstIteration]" = weakref.WeakKeyDictionary()
_step_hooks: list[Any] = []


def current(ddp: Any) -> FirstIteration | None:
    return _iterations.get(ddp.reducer)


@torch._disable_dynamo
def after_forward(ddp: Any, leaves: tuple[Any, ...] = ()) -> None:
    had_gradients_off = ddp.require_backward_grad_sync and not ddp.require_forward_param_sync
    if had_gradients_off or torch.is_inference_mode_enabled():
        return
    if ddp.reducer not in _iterations:
        _iterations[ddp.reducer] = FirstIteration(ddp)
    iteration = _iterations[ddp.reducer]
    iteration.after_forward()
    iteration.watch_hidden_outputs(leaves)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and torch._C._current_graph_task_id() == -1:
        for iteration in list(_iterations.values()):
            iteration.before_step(optimizer)


def _watch_steps() -> None:
    """The hook stays, since torch does not let a hook remove itself."""
    if not _step_hooks:
        _step_hooks.append(register_optimizer_step_pre_hook(_before_step))


def stop() -> None:
    for iteration in list(_iterations.values()):
        iteration.stop()
    while _step_hooks:
        _step_hooks.pop().remove()
