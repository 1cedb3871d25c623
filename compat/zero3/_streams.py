"""Orders our work on a GPU against DeepSpeed's and the host's. On the CPU it does nothing."""

import contextlib
from collections import deque
from collections.abc import Iterator

import torch

from compat.zero3._deepspeed import current_stream, host_may_run_ahead, new_event

# DeepSpeed's own limit, for its gathers and for its reductions.
_MOST_IN_FLIGHT = 2


@contextlib.contextmanager
def in_turn_with(stream: torch.Stream | None) -> Iterator[None]:
    """The block's work starts after all that is queued on `stream`, and ends before what is queued later."""
    if stream is None:
        yield
        return
    current = current_stream()
    current.wait_stream(stream)
    try:
        yield
    finally:
        stream.wait_stream(current)


class Throttle:
    """Keeps the host from issuing collectives far ahead of the device.

    Before torch 2.8, the allocator cannot reuse a buffer that we have freed until NCCL is done with it. A
    host that runs ahead would then allocate new buffers for the whole model.
    """

    def __init__(self) -> None:
        self._issued: deque[torch.Event] = deque()

    def wait_for_room(self) -> None:
        """Call before allocating for a collective."""
        if host_may_run_ahead():
            return
        if len(self._issued) == _MOST_IN_FLIGHT:
            self._issued.popleft().synchronize()
        # The current stream has waited for each collective whose buffer is freed, so this event covers them.
        self._issued.append(new_event())
        self._issued[-1].record()
