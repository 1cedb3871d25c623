"""Read and set the states of the random generators that a call may draw from."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# A device stands for its default generator.
Source = torch.device | torch.Generator
States = dict[Source, torch.Tensor]

_CPU = torch.device("cpu")
_MODES = torch._C._TorchDispatchModeKey


def can_be_read() -> bool:
    """Not in a trace, which draws nothing, nor while a CUDA graph is captured."""
    if any(torch._C._get_dispatch_mode(key) for key in (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def sources_of(*arguments: Any) -> set[Source]:
    found: set[Source] = {_CPU}
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Generator):
            found.add(leaf)
        elif isinstance(leaf, torch.Tensor | torch.device):
            device = leaf.device if isinstance(leaf, torch.Tensor) else leaf
            if hasattr(getattr(torch, device.type, None), "get_rng_state"):
                found.add(device)
    return found


def _state(source: Source) -> torch.Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    return torch.get_rng_state() if source == _CPU else getattr(torch, source.type).get_rng_state(source)


def read(sources: set[Source]) -> States:
    with torch._C._DisableTorchDispatch():
        return {source: _state(source) for source in sources}


def moved_since(before: Mapping[Source, torch.Tensor]) -> States:
    """The present states of those that have drawn since."""
    with torch._C._DisableTorchDispatch():
        return {source: now for source, then in before.items() if not (now := _state(source)).equal(then)}


def restore(source: Source, state: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        if isinstance(source, torch.Generator):
            source.set_state(state)
        elif source == _CPU:
            torch.set_rng_state(state)
        else:
            getattr(torch, source.type).set_rng_state(state, source)
