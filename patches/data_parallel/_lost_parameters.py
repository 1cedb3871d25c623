"""Follow the parameters of a DDP module that its reducer does not average."""

import functools
import hashlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from compat._engine.outcomes import mattered, unmended
from compat.patches.data_parallel import _meeting
from compat.patches.data_parallel._fsdp import has_real_peers

_HOOKS_THAT_AVERAGE = tuple(
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}" for name in ("default_hooks", "powerSGD_hook")
)
# The modules in which a DDP job waits for its peers.
_WAITS_FOR_RANKS = ("torch.autograd.graph", "torch.nn.parallel.distributed")
_ADVICE = "Wrap the model in DDP again after the change"
_IGNORE = (
    "If it is meant to differ between ranks, put it on DDP's ignore list, _ddp_params_and_buffers_to_ignore"
)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


def _accumulators(parameters: Iterable[Tensor]) -> list[Any]:
    """The node that adds to each one's gradient, or None if it is frozen. Moving a parameter replaces it."""
    parameters = list(parameters)
    with torch.enable_grad():
        result = _Inputs.apply(*parameters)
    return [node for node, _ in result.grad_fn.next_functions] if result.grad_fn else [None] * len(parameters)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class _Structure:
    """Tells quickly whether a module still has the same parameters, trainable and where they were."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [table for each in module.modules() for table in (each._parameters, each._modules)]
        self._members, self._parameters = self._read(), list(module.parameters())
        self._accumulators = _accumulators(self._parameters)

    def _read(self) -> list[Any]:
        return [member for table in self._tables for member in table.values()]

    def is_current(self) -> bool:
        return _are_same(self._read(), self._members) and _are_same(
            _accumulators(self._parameters), self._accumulators
        )


def _is_plain(parameter: Any) -> bool:
    """`functional_call` puts other tensors in a module for a while, and a DTensor has ranks of its own."""
    return (
        isinstance(parameter, nn.Parameter) and parameter.is_leaf and not hasattr(parameter, "_local_tensor")
    )


class _Unmendable(RuntimeError):
    def __str__(self) -> str:
        return f"compat: {self.args[0]}"


class _Watch:
    def __init__(self, ddp: Any, reduced: list[Tensor]) -> None:
        self._ddp, self._group = weakref.ref(ddp), ddp.process_group
        # DDP has made these equal on all ranks.
        self._equal = WeakIdKeyDictionary(dict.fromkeys(ddp.module.parameters()))
        self._hooks: list[Any] = []
        # The trainable parameters that no reducer has, and those with a gradient that is not yet averaged.
        self._lost: dict[str, Tensor] = {}
        self._arrived: set[str] = set()
        # Those that a new reducer took over, until the ranks have seen that all of theirs did.
        self._taken_over: dict[str, Tensor] = {}
        # Why the lost ones cannot be averaged, once that is known.
        self._refusal = ""
        # As for the reducer, a forward outside `no_sync` counts until a backward has followed it.
        self._syncs = self._awaits_backward = self._is_queued = False
        # Whether this rank comes to average even if it has no such gradient itself.
        self._always_comes = False
        self.note_reducer(reduced)
        self._structure = _Structure(ddp.module)
        _meeting.name_this_run(self._group)

    @property
    def ddp(self) -> Any:
        return self._ddp()

    def note_reducer(self, reduced: list[Tensor]) -> None:
        names = {id(each): name for name, each in self.ddp.module.named_parameters()}
        self.reduced = {names.get(id(each), str(place)): each for place, each in enumerate(reduced)}
        self._hooked = dict(zip(self.reduced, _accumulators(reduced), strict=True))

    def after_forward(self) -> None:
        if not self._structure.is_current():
            self._follow_change()
        self._syncs = self._awaits_backward = self.ddp.require_backward_grad_sync or self._awaits_backward
        self._is_queued = False
        self._always_comes |= bool(self._arrived)

    def stop(self) -> None:
        self._awaits_backward = self._always_comes = False
        while self._hooks:
            self._hooks.pop().remove()

    def _follow_change(self) -> None:
        self.stop()
        self._structure, trainable = _Structure(self.ddp.module), _trainable(self.ddp)
        self._take_over_moved(trainable)
        reduced = {id(each) for watch in _watches.values() for each in watch.reduced.values()}
        lost = {name: each for name, each in trainable.items() if id(each) not in reduced}
        if lost.keys() != self._lost.keys():
            self._refusal = ""
        self._lost = lost
        self._arrived &= lost.keys()
        if lost or self._taken_over:
            self._hook([*lost.items(), *(("", each) for each in self.reduced.values() if each.requires_grad)])
        if lost:
            self._hooks.append(register_optimizer_step_pre_hook(_weakly(self._before_step)))
            _meeting.answer_in_background(self._group, lambda: True, waits_in=_WAITS_FOR_RANKS)

    def _hook(self, parameters: list[tuple[str, Tensor]]) -> None:
        """These run before the reducer's own hooks. Its parameters go by no name."""
        for name, each in parameters:
            self._hooks.append(each.register_post_accumulate_grad_hook(_weakly(self._on_gradient, name)))

    def _take_over_moved(self, trainable: dict[str, Any]) -> None:
        """A new reducer starts no collective, so a rank that goes on without a backward is left alone."""
        present = {id(each) for each in self.ddp.module.parameters()}
        known = {id(each) for each in self.reduced.values()}
        # Deleting a layer or tying a weight gives its name to a parameter that the reducer already has.
        new = {name: each for name, each in trainable.items() if id(each) not in known}
        now = {
            name: each if id(each) in present else new.get(name, each) for name, each in self.reduced.items()
        }
        nodes = dict(zip(now, _accumulators(now.values()), strict=True))
        if moved := {
            name: now[name] for name, node in nodes.items() if node not in (None, self._hooked[name])
        }:
            self._taken_over |= moved
            if _hooks_average(self.ddp):
                _rebuild_reducer(self.ddp, now)

    def _on_gradient(self, name: str, _: Tensor) -> None:
        is_first, self._awaits_backward = self._awaits_backward, False
        if name:
            self._arrived.add(name)
        if not self._syncs:
            return
        if self._taken_over:
            moved, self._taken_over = self._taken_over, {}
            self._meet(moved, min(moved), "moved or replaced")
            self._compare(moved)
            if not self._lost:
                self.stop()
        if (name or (is_first and self._always_comes)) and not (self._is_queued or self._refusal):
            self._is_queued = True
            _after_backward(self._average_if_possible)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        """A gradient that no optimizer uses does no harm, as when a GAN's loop unfreezes a whole model."""
        if torch.compiler.is_dynamo_compiling():
            return
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if any(id(each) in held and each.grad is not None for each in self._lost.values()):
            self._syncs = self._awaits_backward
            if self._refusal:
                raise _Unmendable(self._refusal)

    def _average_if_possible(self) -> None:
        self._is_queued = False
        try:
            self._average()
        except _Unmendable as error:
            self._refusal = error.args[0]
            unmended("ddp_loses_parameters", self._refusal)

    def _average(self) -> None:
        arrived, self._arrived = self._arrived, set()
        self._meet(self._lost, min(arrived or self._lost), "unfrozen or added")
        self._always_comes = True
        flags = [name in arrived and each.grad is not None for name, each in self._lost.items()]
        uses = torch.tensor(flags, dtype=torch.int32, device=next(iter(self._lost.values())).device)
        dist.all_reduce(uses, group=self._group)
        used = dict(itertools.compress(self._lost.items(), uses.tolist()))
        self._compare(used)
        _average_gradients(used.values(), self._group)

    def _meet(self, parameters: dict[str, Tensor], name: str, change: str) -> None:
        what = f"{name} was {change} after the DDP wrap"
        if not _hooks_average(self.ddp):
            raise _Unmendable(f"{what}, so its gradient misses your communication hook. {_ADVICE}")
        if not self._all_have(repr([(name, each.shape, each.dtype) for name, each in parameters.items()])):
            raise _Unmendable(
                f"{what}, but on another rank it was not, or got no gradient, as when that rank has run out "
                f"of batches under join(). {_ADVICE}. {_IGNORE}"
            )
        mattered("ddp_loses_parameters", f"{what}, and DDP would not have averaged its gradient")

    def _compare(self, parameters: dict[str, Tensor]) -> None:
        """With other values on each rank, the same gradient would not keep them together."""
        for name, each in parameters.items():
            if each not in self._equal and not self._all_have(str(each.detach().abs().double().sum().item())):
                raise _Unmendable(
                    f"{name} is new since the DDP wrap, and has other values on other ranks. "
                    f"{_ADVICE}. {_IGNORE}"
                )
            self._equal[each] = None

    def _all_have(self, text: str) -> bool:
        subject = hashlib.sha256(text.encode()).hexdigest()
        return _meeting.meet(self._group, subject, functools.partial(_meeting.wait_for_name, self._group))


def _trainable(ddp: Any) -> dict[str, Any]:
    names = {*ddp.parameters_to_ignore, *getattr(ddp.module, "_ddp_params_and_buffers_to_ignore", ())}
    everywhere = ddp.module.named_parameters(remove_duplicate=False)
    ignored = {id(each) for name, each in everywhere if name in names or f".{name}" in names}
    return {
        name: each
        for name, each in ddp.module.named_parameters()
        if each.requires_grad and _is_plain(each) and id(each) not in ignored
    }


def _hooks_average(ddp: Any) -> bool:
    return all(getattr(hook, "__module__", "") in _HOOKS_THAT_AVERAGE for hook, _ in ddp._comm_hooks)


def _after_backward(action: Callable[[], None]) -> None:
    """After the outermost one: a reentrant checkpoint runs a backward of its own inside a node."""

    def at_the_end() -> None:
        if (outer := torch._C._current_autograd_node()) is None:
            return action()

        def after_node(*_: Any) -> None:
            handle.remove()
            _after_backward(action)

        handle = outer.register_hook(after_node)

    # Queued twice, it follows DDP's own callbacks, which ranks may queue earlier or later than ours.
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(at_the_end))


@torch.no_grad()
def _average_gradients(parameters: Iterable[Tensor], group: Any) -> None:
    started = []
    for each in parameters:
        each.grad = gradient = torch.zeros_like(each) if each.grad is None else each.grad
        share = (gradient if gradient.is_sparse else gradient.contiguous()).div_(group.size())
        started.append((gradient, share, dist.all_reduce(share, group=group, async_op=True)))
    for gradient, share, work in started:
        work.wait()
        gradient.copy_(share)


def _weakly(method: Any, *first: Any) -> Any:
    """A parameter may outlive its DDP module."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (alive := reference()) and alive(*first, *args)


def _rebuild_reducer(ddp: Any, reduced: dict[str, Tensor]) -> None:
    parameters = list(reduced.values())
    sparse = {
        id(module.weight)
        for module in ddp.module.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    frozen = [each for each in parameters if not each.requires_grad]
    ddp.reducer._remove_autograd_hooks()
    for each in frozen:  # a reducer hooks only trainable ones, and these may be unfrozen again
        each.requires_grad_(True)
    try:
        expects_sparse = [id(each) in sparse for each in parameters]
        ddp._ddp_init_helper(parameters, expects_sparse, dict(enumerate(reduced)), ddp.static_graph)
    finally:
        for each in frozen:
            each.requires_grad_(False)
    ddp._has_rebuilt_buckets = False
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


_watches: "weakref.WeakKeyDictionary[Any, _Watch]" = weakref.WeakKeyDictionary()


def watch(ddp: Any, reduced: list[Tensor]) -> None:
    """DDP's own mixed precision swaps each parameter's data in every step, and hooks it again."""
    if ddp in _watches:
        _watches[ddp].note_reducer(reduced)
    elif has_real_peers(ddp.process_group) and ddp.mixed_precision is None:
        _watches[ddp] = _Watch(ddp, reduced)


def after_forward(ddp: Any) -> None:
    if ddp in _watches and not torch._C._are_functorch_transforms_active():
        _watches[ddp].after_forward()


def forget() -> None:
    while _watches:
        _watches.popitem()[1].stop()
