"""Where a joint graph enters `min_cut`, and whose options it gets: the process's, or its model's.

`import compat` loads this file, so the planner is imported at the first graph.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from compat._engine import registry
from compat._engine.declaration import Wrap
from compat.long_context._chunk import buffers
from compat.long_context._chunk.op import chunk_loop
from compat.long_context._options import Options
from compat.long_context._save import hooks

if TYPE_CHECKING:
    from compat.long_context._planner import Choice

Observer = Callable[["Choice"], None]
# While one model's graph is compiled: its options, and who tells the user of its plan in our place.
_model: ContextVar[tuple[Options, Observer | None] | None] = ContextVar("model", default=None)


def _is_under_inductor() -> bool:
    # The partitioner's own `compiler` argument says "inductor" for every backend.
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and not isinstance(virtualized.V.fake_mode, virtualized.NullHandler)


def _partition(
    options: Options, original: Callable[..., Any], joint_module: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    from compat.long_context import _notices, _planner
    from compat.long_context._save.partitioner import Partitioner

    partition = functools.partial(original, joint_module, *args, **kwargs)
    if hooks.CHOOSER in hooks.output_of(joint_module.graph).meta:  # `project` is planning it
        return partition()
    options, observe = _model.get() or (options, None)
    try:
        partitioner = Partitioner(joint_module, partition, kwargs["num_fwd_outputs"])
        fused = _is_under_inductor()
        choice = _planner.choose(options, partitioner, fused=fused, caveat=_notices.caveat())
        if fused and choice.plan.chunk_tokens:
            buffers.free_promptly()
    except Exception as error:
        # A graph that we cannot plan must still compile. If the fault is torch's, it raises again here.
        stock = partition()
        _notices.announce_failure(error)
        return stock
    _notices.announce(options, choice, may_warn=observe is None)
    if observe:
        observe(choice)
    return tuple(choice.graphs)


def _sync_without_the_gil(options: Options, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Python's dispatcher holds the GIL as it waits for gloo's queue, whose holder may wait for the GIL."""
    with torch._C._DisablePythonDispatcher():
        return original(*args, **kwargs)


EDITS = (
    *hooks.EDITS,
    Wrap(f"{hooks.PARTITIONERS}:_sync_decision_cross_ranks", _sync_without_the_gil, range=">=2.9"),
    Wrap(f"{hooks.PARTITIONERS}:min_cut_rematerialization_partition", _partition, in_place=True),
)


def register_loop_op(options: Options) -> None:
    """Before any graph, as one from the disk cache calls the op without passing through the partitioner."""
    chunk_loop()


def cache_key(options: Options) -> str:
    """What decides a plan, beside the graph and the process's options."""
    from compat.long_context._analysis.lengths import describe_declared_ranges

    return describe_declared_ranges()


def backend_with(
    options: Options, backend: Callable[..., Any], observe: Observer | None = None
) -> Callable[..., Any]:
    """A Dynamo backend whose graphs are planned with `options`, whatever those of the process are."""
    from compat._engine.source_digest import source_digest

    register_loop_op(options)
    tag = f"|min_cut {options} {source_digest([_partition])}"

    def compat_min_cut(graph: GraphModule, inputs: Any, **settings: Any) -> Any:
        tagged = f"{tag} {cache_key(options)}|{torch.compiler.config.cache_key_tag or ''}"
        config: Any = torch.compiler.config
        token = _model.set((options, observe))
        try:
            with registry.edits_in_force("min_cut", options), config.patch(cache_key_tag=tagged):
                return backend(graph, inputs, **settings)
        finally:
            _model.reset(token)

    return compat_min_cut
