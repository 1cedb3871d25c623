"""Tell the user what each graph got: one line, which is a warning where they did not get what they asked."""

import logging
import traceback

from torch.utils.weak import WeakIdKeyDictionary

from compat.long_context._fallback import Concern
from compat.long_context._options import Options
from compat.long_context._planner import Choice
from compat.long_context.plan import Plan, recorded

log = logging.getLogger("compat.min_cut")

_CUT_BY_DDP = (
    "DDP has cut this graph at its gradient buckets, and what crosses a cut is saved. For the whole saving, "
    "set torch._dynamo.config.optimize_ddp = False"
)
# A model has many graphs, so each call of `apply` is warned once of a cause. Its options stand for it.
_warned = WeakIdKeyDictionary()


def caveat() -> str:
    """What limits the saving in the graph that is being compiled, though its plan cannot show it."""
    # Only some releases record this anywhere but on the stack.
    is_cut_by_ddp = any(
        frame.f_code.co_name == "compile_submod"
        and frame.f_globals["__name__"] == "torch._dynamo.backends.distributed"
        for frame, _ in traceback.walk_stack(None)
    )
    return _CUT_BY_DDP if is_cut_by_ddp else ""


def announce(options: Options, choice: Choice, *, may_warn: bool) -> None:
    concerns = {Concern.EVERYONE, Concern.LIMIT}
    # A graph with no layers, such as a fragment between two graph breaks, has nothing to recompute.
    # And where a caveat holds, it is the cause to mend first.
    has_caveat = any(fallback.concern is Concern.EVERYONE for fallback in choice.fallbacks)
    if options.fixes_the_plan and choice.has_layers and not has_caveat:
        concerns.add(Concern.PLAN)
    causes = {fallback.reason for fallback in choice.fallbacks if fallback.concern in concerns}
    recorded.append(choice.plan)
    warned = _warned.setdefault(options, set())
    is_news = may_warn and not causes <= warned
    log.log(logging.WARNING if is_news else logging.INFO, "compat: min_cut: %s", choice.plan)
    warned |= causes


def announce_failure(error: Exception) -> None:
    recorded.append(Plan(0, "stock", None, {}, 0, 0.0, (f"planning failed: {error!r}",)))
    log.warning("compat: min_cut: planning failed, so this graph is partitioned as in stock", exc_info=error)
