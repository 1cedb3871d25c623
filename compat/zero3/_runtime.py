"""One engine's state: installs itself, and opens and closes each forward and backward pass."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from compat._shadow import shadow
from compat.zero3._deepspeed import Engine, zero3_parameters
from compat.zero3._directory import enrol
from compat.zero3._exchange import BACKWARD, Exchange
from compat.zero3._fallback import Fallback
from compat.zero3._hooks import ZeroHooks
from compat.zero3._ledger import Ledger
from compat.zero3._modules import GatheringModules
from compat.zero3._refusals import check_autograd, check_gradient_hooks, unsupported
from compat.zero3._weight import Weight


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Entrance(functools.partial[Any]):
    """Stands in for a module's call. RNNs and parametrized modules would deep-copy it with themselves."""

    def __deepcopy__(self, memo: object) -> None:
        return None


class Runtime:
    """The `Supplier` of its engine's weights."""

    def __init__(self, engine: Engine, compiler: Callable[[Any], Any]) -> None:
        self._engine, self._root = engine, engine.module
        self._compile = functools.lru_cache(maxsize=1)(compiler)
        self._compile(self._root.forward)  # torch rejects bad arguments here, before anything is changed
        params = zero3_parameters(self._root)
        self._weights = [Weight(param, index) for index, param in enumerate(params)]
        enrol(self._weights, self)
        self.ledger = Ledger()
        self._fallback = Fallback(self.ledger, self.gather, self.reduce)
        self._exchange = Exchange(engine, self._weights, self.ledger)
        self._modules = GatheringModules(self._root, self._weights)
        self._hooks = ZeroHooks(engine)
        # Users call submodules directly too, and PEFT's `generate` never calls the root.
        self._entrances = [module for module in self._root.modules() if zero3_parameters(module)]
        by_id = {id(weight.param): weight for weight in self._weights}
        self._weights_under: dict[Hashable, list[Weight]] = {
            position: [by_id[id(param)] for param in zero3_parameters(module)]
            for position, module in enumerate(self._entrances)
        }
        self._installation: contextlib.ExitStack | None = None
        self._pass: contextlib.ExitStack | None = None
        self._kind: Hashable = None

    def install(self) -> None:
        undo = self._installation = contextlib.ExitStack()
        self._hooks.suspend()
        undo.callback(self._hooks.restore)
        for position, module in enumerate(self._entrances):
            # Unlike `forward`, this attribute encloses the hooks and is left out of copies and pickles.
            undo.enter_context(shadow(module, "_compiled_call_impl", _Entrance(self._call, module, position)))
        # Not a bound method, which would take the engine along into a deep copy of the model.
        disarm = torch.compiler.disable(lambda *_: self._modules.disarm())
        undo.callback(self._root.register_forward_pre_hook(disarm).remove)
        self._engine.replace_compile(undo, _refuse_second_compile)
        # Our callback is then queued first, and has delivered the gradients when DeepSpeed's runs.
        self._engine.before_backward(undo, self._begin_backward)
        # In buckets, where DeepSpeed would take one collective for each.
        self._engine.before_persistent_gather(undo, self._gather_persistent)

    def uninstall(self) -> None:
        self._abandon_failed_backward()
        if self._pass is not None:
            raise RuntimeError("cannot remove compat.zero3 during the engine's forward or backward")
        if self._installation is not None:
            self._installation.close()
            self._installation = None

    def gather(self, weight: Weight) -> torch.Tensor:
        if self._pass is None:
            with self._inside_pass(None):
                return self._exchange.gather(weight)
        return self._exchange.gather(weight)

    def reduce(self, weight: Weight, grad: torch.Tensor) -> None:
        if weight.accumulates():
            self._begin_backward()
            self._exchange.reduce(weight, grad.detach())

    def read(self, weight: Weight) -> torch.Tensor:
        return self._fallback.read(weight)

    def adopt(self, tensor: torch.Tensor, weight: Weight) -> None:
        self._fallback.adopt(tensor, weight)

    @torch.compiler.disable
    def _call(self, module: torch.nn.Module, position: int, /, *args: Any, **kwargs: Any) -> Any:
        with self._inside_pass(position):
            return module._call_impl(*args, **kwargs)

    @contextlib.contextmanager
    def _inside_pass(self, kind: Hashable) -> Iterator[None]:
        self._abandon_failed_backward()
        if _in_backward():
            self._begin_backward()
        if self._pass is not None:
            yield
            return
        opened = self._open(kind)
        try:
            weights = self._weights_under.get(kind, self._weights)
            if not all(weight.resident for weight in weights):
                self._gather_persistent()  # they are absent before the first step and after a skipped one
            # With the module gathered, as for `generate` under GatheredParameters, ranks go their own ways.
            may_be_alone = all(weight.resident for weight in weights)
            self.ledger.note_forward()
            with self._fallback.forward():
                yield
            self._finish(opened, may_be_alone)
        finally:
            self._abandon(opened)

    def _begin_backward(self) -> None:
        if self._pass is not None:
            return
        opened = self._open(BACKWARD)
        finish = functools.partial(self._finish, opened, False)
        # When backward raises, autograd drops its callbacks without calling them.
        weakref.finalize(finish, self._abandon, opened)
        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def _open(self, kind: Hashable) -> contextlib.ExitStack:
        if self._installation is None:
            raise RuntimeError("this backward belongs to a forward that ran before handle.remove()")
        check_autograd()
        check_gradient_hooks(self._engine, (weight.param for weight in self._weights))
        self._hooks.suspend()
        with contextlib.ExitStack() as undo:
            undo.enter_context(shadow(self._root, "forward", self._compile(self._root.forward)))
            for module in self._entrances:
                undo.enter_context(shadow(module, "_compiled_call_impl", None))
            undo.callback(self._modules.switch_off)
            self._modules.switch_on()
            self._exchange.begin(kind)
            self._pass, self._kind = undo.pop_all(), kind
        return self._pass

    def _finish(self, opened: contextlib.ExitStack, may_be_alone: bool) -> None:
        with torch.no_grad():
            self._exchange.finish(may_be_alone)
        self._pass = None
        opened.close()

    def _abandon(self, opened: contextlib.ExitStack) -> None:
        if self._pass is opened:
            self._pass = None
            self._exchange.reset()
            opened.close()

    def _abandon_failed_backward(self) -> None:
        if self._pass is not None and self._kind == BACKWARD and not _in_backward():
            self._abandon(self._pass)

    def _gather_persistent(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self._exchange.gather_persistent()


def _refuse_second_compile(*args: object, **kwargs: object) -> None:
    raise unsupported("engine.compile() on an engine that it has compiled: remove the handle first")
