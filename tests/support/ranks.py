"""Run a test's function on several ranks: NCCL where each rank has a GPU, else gloo on loopback."""

import functools
import gc
import warnings

import pytest
import torch
from local_ranks import join_group, launch
from local_ranks import rank_device as rank_device
from simulated_cuda import device as simulated_device

# Set by --require-gpu.
skip_instead_of_gloo = False


def two_ranks_or_the_only_gpu():
    """The world size for a test that also makes sense on one rank."""
    return 1 if torch.cuda.device_count() == 1 else 2


def _backend_for(world):
    gpus = torch.cuda.device_count()
    if gpus >= world:
        return "fake" if simulated_device.is_simulated() else "nccl"
    if gpus:
        shortage = f"{world} ranks need {world} GPUs, and there are {gpus}"
        if skip_instead_of_gloo:
            pytest.skip(shortage)
        warnings.warn(f"{shortage}: running on the CPU, with gloo", stacklevel=3)
    return "gloo"


def _join(backend, rank, world, folder):
    gc.freeze()  # a collection would copy each page that this fork shares with its server
    if backend == "fake":
        simulated_device.configure()
        simulated_device.join_fake_group(rank, world)
    else:
        join_group(backend, rank, world, folder)


def run_ranks(function, *args, world=2, timeout=600, **kwargs):
    """Call a module-level function in fresh processes, and return each rank's result."""
    call, backend = functools.partial(function, *args, **kwargs), _backend_for(world)
    return launch(call, world=world, timeout=timeout, backend=backend, join=_join, preload=["pytest"])
