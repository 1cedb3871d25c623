"""A function that is compiled and planned apart from the rest of the model."""

import contextlib
import dataclasses
import itertools
import threading
import types
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._guards import TracingContext

from compat._backends import DYNAMO_OPTIONS, backend_for
from compat.huggingface._notes import log
from compat.huggingface._parameter_guards import guard_parameters
from compat.huggingface._plan import Need, Obstacle
from compat.long_context import _gpu_kernels
from compat.long_context._entry import backend_with
from compat.long_context._options import Options
from compat.long_context._planner import Choice
from compat.long_context.plan import Plan

# Static and dynamic sizes, one row or several, and each kind of mask: more graphs than torch's limit of 8.
_MOST_GRAPHS = 64
_UNPLANNED = Obstacle("no plan was made: torch.compile is switched off, or its backend has no partitioner")
# Before torch 2.13, Dynamo's settings are those of all threads.
_settings_lock = threading.RLock()


class Refused(Exception):
    """The function has not run. `is_lasting` says that a later call would fare no better."""

    def __init__(self, obstacle: Obstacle, *, is_lasting: bool = True) -> None:
        super().__init__(obstacle.reason)
        self.obstacle, self.is_lasting = obstacle, is_lasting


class CannotCompile(Refused):
    """Torch's verdict, not ours."""


class _NotToBeRun(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one graph, in bytes."""

    plan: Plan
    tokens: int
    # What torch's own partition would peak at.
    stock_peak: int = 0
    attention: int = 0
    # An input that autograd would not save is saved as a copy, and then not held itself.
    copied_inputs: int = 0
    # What it returns beside the stream, such as the keys that it chose for the next block.
    other_results: int = 0
    # How far the backward stays below the peak.
    backward_room: int = 0
    has_dense_scores: bool = False

    @property
    def held(self) -> int:
        return sum(self.plan.saved.values()) - min(self.plan.saved.get("clone", 0), self.copied_inputs)

    def scaled(self, tokens: int, fixed: int) -> Need:
        """For another number of tokens. `fixed` is what surely does not grow with them. It errs high."""
        held, returned, room = (
            each * tokens // self.tokens for each in (self.held, self.other_results, self.backward_room)
        )
        working = self.plan.predicted_peak - sum(self.plan.saved.values())
        working += max(working - fixed, 0) * max(tokens - self.tokens, 0) // self.tokens
        return Need(held, held + working, returned, min(room, self.backward_room))


@dataclasses.dataclass
class Call:
    """What a backend needs to know of the call that it compiles for."""

    tokens: int = 0
    stream: int = 0
    copied_inputs: int = 0
    # Each may refuse: before the graph is compiled, and once it has a plan.
    check_graph: Callable[[torch.fx.GraphModule], Obstacle | None] = lambda _: None
    rewrite: Callable[[torch.fx.GraphModule, bool], None] = lambda *_: None
    # It changes the graph last, and may return what to make of the graph's results in each call.
    split: Callable[[torch.fx.GraphModule], Callable[["Call", Any], Any] | None] = lambda _: None
    check_cost: Callable[[Cost], Obstacle | None] = lambda _: None
    # Just before the graph runs, when nothing can refuse it any more.
    before_running: Callable[[], None] = lambda: None
    # Of the tokens, if they are split over ranks.
    share: Any = None
    only_compiles: bool = False
    cost: Cost | None = None
    # How many of its results need a gradient.
    results: int = 0
    # Whether other code reads attention's weights among them.
    keeps_weights: bool = True


_call: ContextVar[Call | None] = ContextVar("call", default=None)


@torch.compiler.assume_constant_result
def is_tracing_ours() -> bool:
    """Dynamo runs this while it traces."""
    return _call.get() is not None


@torch.compiler.assume_constant_result
def note_results(count: int, keeps_weights: bool) -> bool:
    """Dynamo runs this while it traces, and so compiles again for other arguments."""
    if call := _call.get():
        call.results, call.keeps_weights = count, keeps_weights
    return True


def refuse_to_run_eagerly() -> None:
    """For the first line of a compiled function. Torch skips Dynamo under a dispatch mode, or if told to."""
    if not torch.compiler.is_dynamo_compiling():
        raise Refused(_UNPLANNED, is_lasting=False)


def cause_of(error: BaseException) -> str:
    """Its first line. The log has the rest."""
    log.debug("compat: huggingface: a part cannot run as planned", exc_info=error)
    lines = str(getattr(error, "inner_exception", error)).strip().splitlines()
    # Dynamo's heading for a backend's error says nothing of it.
    inner = [later.strip() for line, later in itertools.pairwise(lines) if line.strip() == "Exception:"]
    return next(iter(inner + lines), type(error).__name__).removesuffix(" at ")[:200]


def inner_backend(arguments: Mapping[str, Any]) -> Callable[..., Any]:
    """What `torch.compile(**arguments)` would hand its graphs to."""
    backend = backend_for(arguments)
    is_inductor = isinstance(backend, torch._TorchCompileInductorWrapper)
    if arguments.get("backend") == "cudagraphs" or (is_inductor and backend.config.get("triton.cudagraphs")):
        raise ValueError(
            "compat.huggingface does not support CUDA graphs, as blocks share one graph and its memory: "
            "use Inductor with mode='default' or 'max-autotune-no-cudagraphs'"
        )
    if is_inductor:
        # The process's own setting is for its other models.
        backend.config["triton.cudagraphs"] = False
    return backend


def _patched(config: Any, **settings: Any) -> contextlib.AbstractContextManager[None]:
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def differentiable_outputs(graph: torch.fx.GraphModule) -> int:
    values = (
        node.meta.get("example_value") for node in graph.graph.find_nodes(op="output")[0].all_input_nodes
    )
    return sum(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


class Compiled:
    """The function is one graph, or is refused before any of it runs."""

    def __init__(self, function: Any, name: str, options: Options, arguments: Mapping[str, Any]) -> None:
        # Of the graph that ran last, among those that have a backward.
        self.cost: Cost | None = None
        self.graphs = 0
        self._inner = inner_backend(arguments)
        self.is_inductor = isinstance(self._inner, torch._TorchCompileInductorWrapper)
        # Dynamo keeps graphs, and which sizes vary, with the code.
        code = function.__code__.replace(co_name=name)
        own = types.FunctionType(code, function.__globals__, name, closure=function.__closure__)
        for_dynamo = {key: value for key, value in arguments.items() if key not in ("backend", "mode")}
        given = arguments.get("options") or {}
        for_dynamo["options"] = {key: given[key] for key in DYNAMO_OPTIONS if key in given} or None
        for_dynamo["fullgraph"] = True
        backend = backend_with(options, self._backend, self._observe)
        self._compiled = torch.compile(own, backend=backend, **for_dynamo)

    def _observe(self, choice: Choice) -> None:
        call = _call.get()
        assert call
        call.cost = Cost(
            choice.plan,
            call.tokens,
            choice.stock_peak,
            choice.attention_bytes,
            call.copied_inputs,
            other_results=max(choice.result_bytes - call.stream, 0) if call.stream else 0,
            backward_room=max(choice.plan.predicted_peak - choice.backward_peak, 0),
            has_dense_scores=choice.has_heads and not choice.attention_bytes,
        )
        if obstacle := call.check_cost(call.cost):
            raise Refused(obstacle)

    def _backend(self, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        call = _call.get()
        assert call
        if obstacle := call.check_graph(graph):
            raise Refused(obstacle)
        call.rewrite(graph, call.keeps_weights)
        finish = call.split(graph)
        guard_parameters(graph, inputs)
        # A graph from that cache has no plan to report. Inductor's own cache still serves the kernels.
        # And a backward that cannot be compiled must fail now, while the eager code can take over.
        settings = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
        needs_a_plan = differentiable_outputs(graph) > 0
        # A backward that overwrites what was saved refuses `retain_graph=True`.
        with _patched(torch._functorch.config, donated_buffer=False, **settings):
            if self.is_inductor:
                compiled = _gpu_kernels.compile_mended(self._inner, graph, inputs)
            else:
                compiled = self._inner(graph, inputs)
        if needs_a_plan and call.cost is None:
            raise Refused(_UNPLANNED)
        if metadata := TracingContext.get().fw_metadata:
            metadata.bw_donated_idxs = []  # torch refuses for `None` too
        self.graphs, cost = self.graphs + 1, call.cost

        def run(*inputs: Any) -> Any:
            self.cost = cost or self.cost
            if call := _call.get():
                call.cost = cost
                if call.only_compiles:
                    raise _NotToBeRun
                call.before_running()
            results = compiled(*inputs)
            return finish(call, results) if finish and call else results

        return run

    def __call__(self, call: Call, *args: Any) -> Any:
        limits = dict.fromkeys(["recompile_limit", "cache_size_limit"], _MOST_GRAPHS)
        # DDP would cut the graph at its buckets, though it already gets each block's gradients in time.
        settings = {"optimize_ddp": False, "skip_nnmodule_hook_guards": False, **limits}
        token = _call.set(call)
        try:
            with _settings_lock, _patched(torch._dynamo.config, **settings):
                return self._compiled(*args)
        except _NotToBeRun:
            return None
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            if isinstance(inner := getattr(error, "inner_exception", None), Refused):
                raise type(inner)(inner.obstacle) from None
            raise CannotCompile(Obstacle(f"it cannot be compiled ({cause_of(error)})")) from None
        finally:
            _call.reset(token)
