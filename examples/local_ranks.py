"""Run a function on several ranks of this machine, which talk over loopback."""

import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

# Ranks fork from a server that has paid for its imports once, and that ignores those that are missing.
# Some releases touch CUDA in these, and no fork of that process could then use it.
_HEAVY_IMPORTS = ["torch._inductor.compile_fx", "torch.distributed.fsdp", "transformers.modeling_utils"]

Join = Callable[[str, int, int, str], None]


def rank_device() -> torch.device:
    """The device of the calling rank."""
    return torch.device("cpu") if dist.get_backend() == "gloo" else torch.device("cuda", dist.get_rank())


def join_group(backend: str, rank: int, world: int, folder: str) -> None:
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world)


def _one_rank(rank: int, world: int, backend: str, join: Join, folder: str, pickled_call: bytes) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), LOCAL_SIZE=str(world), MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if backend == "gloo":
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    else:
        torch.cuda.set_device(rank)
    join(backend, rank, world, folder)
    # Only now: this imports the function's module, which may look for GPUs.
    call = pickle.loads(pickled_call)
    torch.manual_seed(0)
    Path(folder, str(rank)).write_bytes(pickle.dumps(call()))
    dist.barrier()


def ranks_context(preload: Sequence[str] = ()) -> Any:
    """The `multiprocessing` context that starts ranks fastest."""
    heavy = [] if torch.cuda.is_available() else _HEAVY_IMPORTS
    multiprocessing.set_forkserver_preload([*preload, "torch", *heavy])
    return multiprocessing.get_context("forkserver" if hasattr(os, "fork") else "spawn")


def launch(
    call: Callable[[], Any],
    *,
    world: int = 2,
    timeout: float = 600,
    backend: str | None = None,
    join: Join = join_group,
    preload: Sequence[str] = (),
) -> list[Any]:
    """Each rank's result of `call`, which must pickle. By default on NCCL if each has a GPU, else gloo."""
    backend = backend or ("nccl" if torch.cuda.device_count() >= world else "gloo")
    start_method = ranks_context(preload).get_start_method()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world, backend, join, folder, pickle.dumps(call))
        ranks = torch.multiprocessing.start_processes(
            _one_rank, arguments, world, join=False, start_method=start_method
        )
        deadline = time.monotonic() + timeout
        while not ranks.join(1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                name = getattr(call, "func", call).__name__
                raise TimeoutError(f"{name} did not finish on {world} ranks in {timeout} s")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world)]
