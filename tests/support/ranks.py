"""Run a function on several ranks: NCCL where each rank has a GPU, else gloo on loopback."""

import multiprocessing
import os
import pickle
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

# Ranks fork from a server that has paid for these imports once. It ignores those that are missing.
multiprocessing.set_forkserver_preload(
    ["pytest", "torch._inductor.compile_fx", "torch.distributed.fsdp", "transformers.modeling_utils"]
)


def rank_device():
    """The device of the calling rank."""
    return torch.device("cuda", dist.get_rank()) if dist.get_backend() == "nccl" else torch.device("cpu")


def _one_rank(rank, world, folder, function, args, kwargs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_WORLD_SIZE=str(world), LOCAL_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    on_gpu = torch.cuda.device_count() >= world
    if on_gpu:
        torch.cuda.set_device(rank)
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", f"file://{folder}/store", rank=rank, world_size=world
    )
    torch.manual_seed(0)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args, **kwargs)))
    dist.barrier()


def run_ranks(function, *args, world=2, timeout=600, **kwargs):
    """Call a module-level function in fresh processes, and return each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.start_processes(
            _one_rank, (world, folder, function, args, kwargs), world, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + timeout
        while not ranks.join(1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                raise TimeoutError(f"{function.__name__} did not finish on {world} ranks in {timeout} s")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world)]
