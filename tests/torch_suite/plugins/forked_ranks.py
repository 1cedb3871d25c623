"""A pytest plugin. Torch's tests spawn new ranks for each test, which then mostly waits for their imports."""

import multiprocessing
import sys
import time

import pytest
import torch.distributed
import torch.multiprocessing

_destroy = torch.distributed.destroy_process_group


def _destroy_once_idle(*args, **kwargs):
    """Gloo's destructor holds the GIL, and waits for a thread that may need it to free its last tensors."""
    time.sleep(0.3)
    _destroy(*args, **kwargs)


torch.distributed.destroy_process_group = _destroy_once_idle


def pytest_collection_finish():
    helpers = [name for name in sys.modules if name.startswith("torch.testing._internal")]
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", *helpers])
    torch.multiprocessing.get_context = lambda method: multiprocessing.get_context("forkserver")


def pytest_runtest_setup(item):
    if getattr(item.instance, "world_size", None) == 0:
        pytest.skip("it starts a rank for each GPU, and would pass with none")
