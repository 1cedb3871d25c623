"""A pytest plugin. Torch's tests spawn new ranks for each test, which then mostly waits for their imports."""

import multiprocessing

import torch.multiprocessing


def pytest_collection_finish(session):
    multiprocessing.set_forkserver_preload(sorted({item.module.__name__ for item in session.items}))
    torch.multiprocessing.get_context = lambda method: multiprocessing.get_context("forkserver")
