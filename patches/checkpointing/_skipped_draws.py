"""Move the generators past the random ops that a selective checkpoint saved, and so does not run again."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from compat._engine.outcomes import mattered
from compat.patches import _generators
from compat.patches._generators import States

_KNOWN_NAMESPACES = {"aten", "prim", "prims", "c10d", "_c10d_functional", "c10d_functional", "profiler"}


@functools.cache
def _place_of_dropout(op: Any) -> int | None:
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else ()
    return next((place for place, argument in enumerate(arguments) if argument.name == "dropout_p"), None)


@functools.cache
def may_draw(op: Any) -> bool:
    """Custom ops seldom carry the tag, and a higher-order op may hold anything."""
    if not isinstance(op, torch._ops.OpOverload):
        return True
    return torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in _KNOWN_NAMESPACES


def _is_idle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not _generators.can_be_read():
        return True
    if (place := _place_of_dropout(op)) is None:
        return False
    default = op._schema.arguments[place].default_value
    return bool((args[place] if place < len(args) else kwargs.get("dropout_p", default)) == 0)


class Draws:
    """Of one checkpointed call. Like torch, it pairs the two passes by each op's order of calls."""

    def __init__(self) -> None:
        self.moves: defaultdict[Any, deque[tuple[States, States]]] = defaultdict(deque)
        self.has_skipped = False

    def record(self, run: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
        if _is_idle(op, args, kwargs):
            return run()
        before = _generators.read(_generators.sources_of(args, kwargs))
        result = run()
        after = _generators.moved_since(before)
        self.moves[op].append(({source: before[source] for source in after}, after))
        return result

    def replay(self, run: Callable[[], Any], op: Any, args: Any, kwargs: Any) -> Any:
        if not self.moves[op] or _is_idle(op, args, kwargs):
            return run()
        before, after = self.moves[op].popleft()
        # A generator that the checkpoint did not rewind must not be set back to where it once was.
        elsewhere = _generators.moved_since(before)
        result = run()
        rewound = {source: state for source, state in before.items() if source not in elsewhere}
        drawn = _generators.moved_since(rewound)
        if drawn and self.has_skipped:
            mattered("selective_checkpoint_rng", "a checkpoint would have replayed other random numbers")
        for source in rewound.keys() - drawn.keys():
            _generators.restore(source, after[source])
            self.has_skipped = True
        return result
