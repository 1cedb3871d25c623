"""Python's `random` gives the same numbers in every call of a compiled function.

Up to 2.14, Dynamo draws from a copy of a `random.Random` while it traces. Each call then resets the real
generator to that copy's state, which also repeats the numbers of other code that uses it. From 2.14 it treats
`random.shuffle` and `random.sample` alike, and so resets the global generator. On every release it freezes a
`random.Random()` or `seed()` that has no seed.

We have each call draw its numbers from the real generator before the graph runs, with no graph break.

A `shuffle`, `sample` or `getstate` changes the graph itself, so it is a graph break, unless the function
seeds the generator. Under `fullgraph=True` it raises in the first call for which the traced result is wrong.
Draw outside the function, and pass the result in.
"""

import random
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from compat._engine.declaration import Patch, Probe, Wrap
from compat._engine.outcomes import mattered
from compat._engine.versions import torch_matches

_NAME = "python_random"
_MODULE = "torch._dynamo.variables.misc"
_NUMBERS = ("random", "randint", "randrange", "uniform")
_WHOLE_STATE = ("shuffle", "sample", "getstate")


def _break_graph(reason: str) -> NoReturn:
    from torch._dynamo.exc import Unsupported

    raise Unsupported(f"compat's python_random: {reason}")


def _may_break(tx: Any) -> bool:
    return not (tx.output.root_tx.one_graph or getattr(tx, "error_on_graph_break", False))


def _has_no_seed(args: Any, kwargs: Any) -> bool:
    seeds = [*args[:1], *(seed for name, seed in kwargs.items() if name != "version")]
    return all(seed.is_python_constant() and seed.as_python_constant() is None for seed in seeds)


def _call_method(original: Callable[..., Any], self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    from torch._dynamo.variables import ConstantVariable

    from compat.patches.compiler._live_generators import LiveGenerator, live

    if self.source is not None and not tx.output.side_effects.is_modified(self):
        live.setdefault(self.random, LiveGenerator(self))
    generator = live.get(self.random)
    if name == "seed" and _has_no_seed(args, kwargs):
        mattered(_NAME, "seed() would have given the same state in every compiled call")
        if generator is None:
            _break_graph("seed() would be frozen into the graph")
        generator.reseed(tx, self)
        return ConstantVariable.create(None)
    if name in ("seed", "setstate"):
        # After one of our breaks a state or a seed varies between calls, and torch would fail on that.
        if not all(argument.is_python_constant() for argument in args):
            _break_graph(f"the argument of {name}() is no constant")
        live.pop(self.random, None)
    elif generator and name in _WHOLE_STATE:
        mattered(_NAME, f"{name}() would have given the same result in every compiled call")
        if _may_break(tx):
            _break_graph(f"{name}() would be frozen into the graph")
        return generator.freeze(tx, self, lambda twin: original(twin, tx, name, args, kwargs), f"{name}()")
    # From 2.15, torch draws from a generator that the function is given.
    elif generator and name in _NUMBERS and (self.source is None or torch_matches("<2.15")):
        mattered(_NAME, f"{name}() would have given the same number in every compiled call")
        return generator.draw(tx, self, name, args, kwargs)
    return original(self, tx, name, args, kwargs)


def _construct(original: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    from compat.patches.compiler._live_generators import LiveGenerator, live

    variable = original(self, tx, args, kwargs)
    if _has_no_seed(args, kwargs):
        live[variable.random] = LiveGenerator(variable)
    return variable


def _reconstruct(original: Callable[..., None], self: Any, codegen: Any) -> None:
    from compat.patches.compiler._live_generators import live

    if self.source is None and (generator := live.get(self.random)):
        generator.load(codegen)
    else:
        original(self, codegen)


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
    name=_NAME,
    summary="Python's random numbers are the same in every call of a compiled function",
    range=">=2.6",
    upstream="https://github.com/pytorch/pytorch/issues/197085",
    edits=(
        Wrap(f"{_MODULE}:RandomVariable.call_method", _call_method),
        Wrap(f"{_MODULE}:RandomClassVariable.call_function", _construct),
        Wrap(f"{_MODULE}:RandomVariable.reconstruct", _reconstruct),
    ),
    probe=Probe(_probe, {"shuffle varies": True, "randint varies": True}),
)
