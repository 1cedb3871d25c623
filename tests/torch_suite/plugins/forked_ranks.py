"""A pytest plugin. Torch's tests spawn new ranks for each test, which then mostly waits for their imports."""

import multiprocessing
import sys

import pytest
import torch.multiprocessing


def pytest_collection_finish():
    helpers = [name for name in sys.modules if name.startswith("torch.testing._internal")]
    multiprocessing.set_forkserver_preload(["torch._dynamo", *helpers])
    torch.multiprocessing.get_context = lambda method: multiprocessing.get_context("forkserver")


def pytest_runtest_setup(item):
    if getattr(item.instance, "world_size", None) == 0:
        pytest.skip("it starts a rank for each GPU, and would pass with none")
