"""Python's random numbers are frozen into a compiled function, so that every call gets the same.

Dynamo draws from a copy of a `random.Random` while it traces, and then resets the real one to that copy's
state in every call. From 2.14 it treats `random.shuffle` and `random.sample` alike, and so resets the global
generator.

We break the graph at each draw that depends on a state from outside the call, so that Python makes it. Where
a break would be an error, as under `fullgraph=True`, we leave the draw frozen and warn.
"""

import logging
import random
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

log = logging.getLogger("compat")

_MODULE = "torch._dynamo.variables.misc"
_NUMBERS = ("random", "randint", "randrange", "uniform")
_WHOLE_STATE = ("shuffle", "sample", "getstate")


def _break_graph(reason: str) -> None:
    from torch._dynamo.exc import Unsupported

    raise Unsupported(f"compat's python_random: {reason}")


def _leave_to_python(tx: Any, call: str) -> None:
    root = tx.output.root_tx
    if root.one_graph or getattr(tx, "error_on_graph_break", False):
        log.warning(
            "compat: %s at %s:%s gives the same result in every call of the compiled function, as no graph "
            "break is allowed there. Draw outside it and pass the result in, or use torch's random functions",
            *(call, tx.f_code.co_filename, tx.lineno),
        )
        return
    mattered("python_random", f"{call} would have given the same result in every compiled call")
    _break_graph(f"{call} would be frozen into the graph")


def _has_no_seed(args: Any, kwargs: Any) -> bool:
    seeds = [*args[:1], *(seed for name, seed in kwargs.items() if name != "version")]
    return all(seed.is_python_constant() and seed.as_python_constant() is None for seed in seeds)


def _call_method(original: Callable[..., Any], self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    # From 2.15, torch draws plain numbers from the real generator in every call.
    frozen = _WHOLE_STATE if torch_matches(">=2.15") else _WHOLE_STATE + _NUMBERS
    is_known = self.source is None or tx.output.side_effects.is_modified(self)
    if (name in frozen and not is_known) or (name == "seed" and _has_no_seed(args, kwargs)):
        _leave_to_python(tx, f"random's {name}()")
    # After one of our breaks a state or a seed varies between calls, and torch would fail on that.
    if name in ("seed", "setstate") and not all(argument.is_python_constant() for argument in args):
        _break_graph(f"the argument of {name}() is no constant")
    return original(self, tx, name, args, kwargs)


def _construct(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if _has_no_seed(args, kwargs):
        _leave_to_python(tx, "random.Random()")
    return original(self, tx, args, kwargs)


def _probe() -> dict[str, bool]:
    own = random.Random(0)

    def draw(x: torch.Tensor) -> torch.Tensor:
        order = [0, 1, 2, 3]
        random.shuffle(order)
        return torch.stack([x + order[0], x + own.randint(0, 3)])

    compiled = torch.compile(draw, backend="eager")
    random.seed(0)
    shuffled, drawn = torch.stack([compiled(torch.zeros(())) for _ in range(12)]).t().tolist()
    return {"shuffle varies": len(set(shuffled)) > 1, "randint varies": len(set(drawn)) > 1}


PATCH = Patch(
    name="python_random",
    summary="Python's random numbers are the same in every call of a compiled function",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/197085",
    edits=(
        Wrap(f"{_MODULE}:RandomVariable.call_method", _call_method),
        Wrap(f"{_MODULE}:RandomClassVariable.call_function", _construct),
    ),
    probe=Probe(_probe, {"shuffle varies": True, "randint varies": True}),
)
