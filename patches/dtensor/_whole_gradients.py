"""Follow a gradient that every rank holds whole, from `from_local` through plain ops to a `to_local`.

The mark lies on the gradient itself, so it is lost wherever a hook replaces it or autograd adds another.
"""

from collections.abc import Callable
from typing import Any

import torch

_MARK = "_compat_whole_on"
# Most gradients lead to no such `to_local`, and the search must stay cheap for them.
_MOST_OPS = 32


def is_whole(gradient: torch.Tensor, place: Any) -> bool:
    # By the version we see if autograd has since added another gradient in place.
    return bool(getattr(gradient, _MARK, None) == (place, gradient._version))


def _mark(gradient: torch.Tensor, place: Any) -> None:
    setattr(gradient, _MARK, (place, gradient._version))


def _is_plain_op(node: Any) -> bool:
    """A custom Function or a collective may scale or mix the ranks' gradients as it likes."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return not is_custom and type(node).__name__.rstrip("0123456789").endswith("Backward")


def _pass_mark_through(node: Any, place: Any) -> None:
    def pass_on(results: Any, gradients: Any) -> None:
        handle.remove()
        if all(gradient is None or is_whole(gradient, place) for gradient in gradients):
            for result in results:
                if result is not None:
                    _mark(result, place)

    handle = node.register_hook(pass_on)


def _leads_to_goal(node: Any, place: Any, is_goal: Callable[[Any], bool], known: dict[Any, bool]) -> bool:
    if node not in known:
        known[node] = is_goal(node)
        if _is_plain_op(node) and len(known) <= _MOST_OPS:
            below = [_leads_to_goal(earlier, place, is_goal, known) for earlier, _ in node.next_functions]
            if any(below):
                known[node] = True
                _pass_mark_through(node, place)
    return known[node]


def mark_on_its_way(gradient: torch.Tensor, place: Any, node: Any, is_goal: Callable[[Any], bool]) -> None:
    """`node` is the next to get the gradient, and `place` says on which mesh and axes it is whole."""
    if _leads_to_goal(node, place, is_goal, {}):
        _mark(gradient, place)
