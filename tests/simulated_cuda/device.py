"""What a process needs to know about the simulated device that run.py gave it."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))  # a script may have only `tests` on its path
from simulated_device import COUNTS_SYMBOL, configure, is_simulated

__all__ = ["Counts", "configure", "counting", "is_simulated", "join_fake_group", "running_counts"]

_FIELDS = [
    "aten_kernels",
    "triton_kernels",
    "matmuls",
    "copies",
    "host_syncs",
    "event_waits",
    "graph_launches",
]


class Counts(ctypes.Structure):
    """`host_syncs` are waits for a whole stream or device; `event_waits` are waits for one event."""

    _fields_ = [(name, ctypes.c_long) for name in _FIELDS]  # as in library/simulation.h

    @property
    def launches(self) -> int:
        return self.aten_kernels + self.triton_kernels + self.matmuls + self.copies


def running_counts() -> Counts:
    """The totals of this process. They keep changing."""
    return Counts.in_dll(ctypes.CDLL(None), COUNTS_SYMBOL)


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """What the block asks of the device. The counts are filled in when it ends."""
    running = running_counts()
    before, during = Counts.from_buffer_copy(running), Counts()
    yield during
    for name in _FIELDS:
        setattr(during, name, getattr(running, name) - getattr(before, name))


def join_fake_group(rank: int, world: int) -> None:
    """NCCL cannot start here. The `fake` backend's collectives return at once, so no peer need exist."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
