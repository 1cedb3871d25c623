"""A function that is compiled and planned apart from the rest of the model."""

import contextlib
import dataclasses
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._guards import TracingContext

from compat._backends import DYNAMO_OPTIONS, backend_for
from compat._shadow import shadow
from compat.huggingface._notes import log
from compat.huggingface._parameter_guards import guard_parameters
from compat.long_context._entry import backend_with
from compat.long_context._options import Options
from compat.long_context._planner import Choice
from compat.long_context.plan import Plan

# Static and dynamic sizes, one row or several, and each kind of mask: more graphs than torch's limit of 8.
_MOST_GRAPHS = 64
UNPLANNED = "no plan was made: torch.compile is switched off, or its backend has no partitioner"
CompileError = (TorchDynamoException, FailOnRecompileLimitHit)


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of the graphs that one call compiled, in bytes."""

    plans: tuple[Plan, ...]
    tokens: int
    # What torch's own partition would peak at.
    stock_peak: int
    attention: int
    # What the code between two graphs is taken to save: all that they return.
    between: int = 0

    @property
    def held(self) -> int:
        return self.between + sum(sum(plan.saved.values()) for plan in self.plans)

    @property
    def peak(self) -> int:
        return self.held + max(plan.predicted_peak - sum(plan.saved.values()) for plan in self.plans)


def unbound(forward: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function and its first arguments. Some releases compile again for each new bound method."""
    return (forward.__func__, (forward.__self__,)) if isinstance(forward, types.MethodType) else (forward, ())


def cause_of(error: BaseException) -> str:
    """Its first line. The log has the rest."""
    log.debug("compat: huggingface: a part cannot be compiled", exc_info=error)
    lines = str(getattr(error, "inner_exception", error)).strip().splitlines()
    # Dynamo's heading for a backend's error says nothing of it.
    inner = [later.strip() for line, later in itertools.pairwise(lines) if line.strip() == "Exception:"]
    return next(iter(inner + lines), type(error).__name__)[:200]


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


def _torchs_own_linear() -> contextlib.AbstractContextManager[None]:
    """ZeRO-3's saves the weight and not a view of it. Dynamo cannot trace it, and our plans do the same."""
    if torch.nn.functional.linear.__module__.startswith("deepspeed."):
        return shadow(torch.nn.functional, "linear", torch._C._nn.linear)
    return contextlib.nullcontext()


class Compiled:
    def __init__(self, function: Any, name: str, options: Options, arguments: Mapping[str, Any]) -> None:
        self.cost: Cost | None = None
        self.graphs = 0
        self._choices: list[Choice] = []
        inner = inner_backend(arguments)

        def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
            self.graphs += 1
            guard_parameters(graph, inputs)
            # A graph from that cache has no plan to report. Inductor's own cache still serves the kernels.
            # And a backward that cannot be compiled must fail now, while the eager code can take over.
            settings = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
            # A backward that overwrites what was saved refuses `retain_graph=True`.
            with _patched(torch._functorch.config, donated_buffer=False, **settings):
                compiled = inner(graph, inputs)
            if metadata := TracingContext.get().fw_metadata:
                metadata.bw_donated_idxs = []  # torch refuses for `None` too
            return compiled

        # Dynamo keeps graphs, and which sizes vary, with the code.
        code = function.__code__.replace(co_name=name)
        own = types.FunctionType(code, function.__globals__, name, closure=function.__closure__)
        for_dynamo = {key: value for key, value in arguments.items() if key not in ("backend", "mode")}
        given = arguments.get("options") or {}
        for_dynamo["options"] = {key: given[key] for key in DYNAMO_OPTIONS if key in given} or None
        self._compiled = torch.compile(
            own, backend=backend_with(options, backend, self._choices.append), **for_dynamo
        )

    def __call__(self, tokens: int, *args: Any) -> Any:
        limits = dict.fromkeys(["recompile_limit", "cache_size_limit"], _MOST_GRAPHS)
        self._choices.clear()
        # DDP would cut the graph at its buckets, though it already gets each block's gradients in time.
        settings = {"optimize_ddp": False, "skip_nnmodule_hook_guards": False, **limits}
        with _patched(torch._dynamo.config, **settings), _torchs_own_linear():
            result = self._compiled(*args)
        if self._choices:
            plans = tuple(choice.plan for choice in self._choices)
            stock_peak = max(choice.stock_peak for choice in self._choices)
            attention = sum(choice.attention_bytes for choice in self._choices)
            between = sum(choice.result_bytes for choice in self._choices) if len(plans) > 1 else 0
            self.cost = Cost(plans, tokens, stock_peak, attention, between)
            self._choices.clear()
        return result
