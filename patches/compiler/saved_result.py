"""Updating a compiled result in place before the backward silently changes the gradients.

The result may be a view of a value that the graph saved. Autograd does not know the views that compiled code
makes, so the two count their writes apart. We save the value as a view of the result, and autograd raises its
usual error. That costs no memory, where a copy would double the logits of a language model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _memory(value: Any) -> tuple[int, torch.dtype] | None:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return (
        (value.untyped_storage()._cdata, value.dtype) if is_plain and torch._C._has_storage(value) else None
    )


def _owners(saved: Sequence[Any], results: Sequence[Any], inputs: Sequence[Any]) -> dict[int, int]:
    """By the place of a saved value, the place of the result in whose memory it lies."""
    given = {None, *map(_memory, inputs)}
    places = {memory: place for place, memory in enumerate(map(_memory, results)) if memory not in given}
    return {
        place: places[memory]
        for place, memory in enumerate(map(_memory, saved))
        if memory in places and saved[place] is not results[places[memory]]
    }


def _watch_results(function: Any) -> None:
    stock, owners = function.forward, None

    def forward(ctx: Any, *args: Any) -> Any:
        nonlocal owners
        results = stock(ctx, *args)
        if owners is None:
            owners = _owners(ctx.to_save or (), results, args)
        if owners:
            saved = list(ctx.to_save)
            for place, owner in owners.items():
                value, result = saved[place], results[owner]
                if _memory(value) == _memory(result):
                    saved[place] = result.detach().as_strided(
                        value.shape, value.stride(), value.storage_offset()
                    )
            ctx.to_save = tuple(saved)
        return results

    function.forward = staticmethod(forward)


def _post_compile(
    original: Callable[..., Any], self: Any, compiled_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    if self.trace_joint:
        _watch_results(compiled_fn.__self__)
    return original(self, compiled_fn, *args, **kwargs)


def _flat_exponentials(x: torch.Tensor) -> torch.Tensor:
    return x.exp().view(-1)


def _probe() -> bool:
    x = torch.zeros(2, 2, requires_grad=True)
    try:
        torch.compile(_flat_exponentials, backend="aot_eager")(x).mul_(3).sum().backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


PATCH = Patch(
    name="saved_result",
    summary="Updating a compiled result in place silently changes a value that the backward needs",
    range=">=2.6",
    edits=(
        Wrap("torch._functorch._aot_autograd.runtime_wrappers:RuntimeWrapper.post_compile", _post_compile),
    ),
    probe=Probe(_probe, True),
)
