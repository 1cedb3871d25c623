"""Tell the user what each graph got: one line, which is a warning where they did not get what they asked."""

import dataclasses
import logging
import traceback

from torch.utils.weak import WeakIdKeyDictionary

from compat.long_context.options import Options
from compat.long_context.plan import Plan, recorded

log = logging.getLogger("compat.min_cut")

_CUT_BY_DDP = (
    "DDP has cut this graph at its gradient buckets, and what crosses a cut is saved. For the whole saving, "
    "set torch._dynamo.config.optimize_ddp = False"
)
# A model has many graphs, so each call of `apply` is warned once of a cause. Its options stand for it.
_warned = WeakIdKeyDictionary()


def _is_cut_by_ddp() -> bool:
    # Only some releases record this anywhere but on the stack.
    return any(
        frame.f_code.co_name == "compile_submod"
        and frame.f_globals["__name__"] == "torch._dynamo.backends.distributed"
        for frame, _ in traceback.walk_stack(None)
    )


def announce(options: Options, plan: Plan, has_layers: bool) -> None:
    """A graph with no layers, such as a fragment between two graph breaks, has nothing to recompute."""
    asked_for_more = options.peak_memory or (
        has_layers and (options.chunk_tokens or options.recompute_attention)
    )
    causes = set(plan.fallbacks if asked_for_more else ())
    if options.peak_memory and not (options.chunk_tokens or options.recompute_attention):
        causes = {cause for cause in causes if "peak_memory" in cause}  # the limit alone was asked for
    if plan.sequence >= options.min_sequence and _is_cut_by_ddp():
        causes = {_CUT_BY_DDP, *(cause for cause in causes if "peak_memory" in cause)}
        at_peak, plan = plan.at_peak, dataclasses.replace(plan, fallbacks=(*plan.fallbacks, _CUT_BY_DDP))
        plan.at_peak.update(at_peak)
    recorded.append(plan)
    warned = _warned.setdefault(options, set())
    log.log(logging.INFO if causes <= warned else logging.WARNING, "compat: min_cut: %s", plan)
    warned |= causes


def announce_failure(error: Exception) -> None:
    recorded.append(Plan(0, "stock", None, {}, 0, 0.0, (f"planning failed: {error!r}",)))
    log.warning("compat: min_cut: planning failed, so this graph is partitioned as in stock", exc_info=error)
