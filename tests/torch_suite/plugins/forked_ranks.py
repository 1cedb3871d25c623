"""A pytest plugin. Torch's tests spawn new ranks for each test, which then mostly waits for their imports."""

import multiprocessing

import pytest
import torch.multiprocessing


def pytest_collection_finish(session):
    multiprocessing.set_forkserver_preload(sorted({item.module.__name__ for item in session.items}))
    torch.multiprocessing.get_context = lambda method: multiprocessing.get_context("forkserver")


def pytest_runtest_setup(item):
    if getattr(item.instance, "world_size", None) == 0:
        pytest.skip("it starts a rank for each GPU, and would pass with none")
