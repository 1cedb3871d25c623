"""What a process needs to know about the simulated device that run.py gave it."""

import contextlib
import ctypes
from collections.abc import Iterator

_SYMBOL = "simulated_cuda_counts"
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


def is_simulated() -> bool:
    return hasattr(ctypes.CDLL(None), _SYMBOL)


def running_counts() -> Counts:
    """The totals of this process. They keep changing."""
    return Counts.in_dll(ctypes.CDLL(None), _SYMBOL)


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """What the block asks of the device. The counts are filled in when it ends."""
    running = running_counts()
    before, during = Counts.from_buffer_copy(running), Counts()
    yield during
    for name in _FIELDS:
        setattr(during, name, getattr(running, name) - getattr(before, name))


def configure() -> None:
    """Switch off what needs a device that computes. On any other device this does nothing."""
    if not is_simulated():
        return
    import torch._inductor.config

    torch._inductor.config.triton.autotune_pointwise = False  # every candidate would take the same time
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    show_values = torch.Tensor.__repr__

    def show(tensor: torch.Tensor, **options: object) -> str:
        # Formatting reads sizes back from the device, and allocates whatever it finds there.
        if tensor.is_cuda and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            return f"tensor(simulated, size={tuple(tensor.shape)}, dtype={tensor.dtype})"
        return show_values(tensor, **options)

    torch.Tensor.__repr__ = show


def join_fake_group(rank: int, world: int) -> None:
    """NCCL cannot start here. The `fake` backend's collectives return at once, so no peer need exist."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
