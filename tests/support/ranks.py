"""Run a function on several ranks: NCCL where each rank has a GPU, else gloo on loopback."""

import multiprocessing
import os
import pickle
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from simulated_cuda import device as simulated_device

# Set by --require-gpu.
skip_instead_of_gloo = False

# Ranks fork from a server that has paid for these imports once. It ignores those that are missing.
_LIGHT_IMPORTS = ["pytest", "torch"]
# Some releases touch CUDA in these, and no fork of that process could then use it.
_HEAVY_IMPORTS = ["torch._inductor.compile_fx", "torch.distributed.fsdp", "transformers.modeling_utils"]


def rank_device():
    """The device of the calling rank."""
    return torch.device("cpu") if dist.get_backend() == "gloo" else torch.device("cuda", dist.get_rank())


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


def _one_rank(rank, world, backend, folder, pickled_call):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), LOCAL_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "gloo":
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    else:
        torch.cuda.set_device(rank)
    if backend == "fake":
        simulated_device.configure()
        simulated_device.join_fake_group(rank, world)
    else:
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world)
    # Only now: this imports the test's module, which may look for GPUs.
    function, args, kwargs = pickle.loads(pickled_call)
    torch.manual_seed(0)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args, **kwargs)))
    dist.barrier()


def run_ranks(function, *args, world=2, timeout=600, **kwargs):
    """Call a module-level function in fresh processes, and return each rank's result."""
    backend, call = _backend_for(world), pickle.dumps((function, args, kwargs))
    multiprocessing.set_forkserver_preload(
        _LIGHT_IMPORTS + ([] if torch.cuda.is_available() else _HEAVY_IMPORTS)
    )
    start_method = "forkserver" if hasattr(os, "fork") else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _one_rank, (world, backend, folder, call), world, join=False, start_method=start_method
        )
        deadline = time.monotonic() + timeout
        while not ranks.join(1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                raise TimeoutError(f"{function.__name__} did not finish on {world} ranks in {timeout} s")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world)]
