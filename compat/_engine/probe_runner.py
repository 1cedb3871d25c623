"""The child process that runs probes. It imports torch once, then forks for each probe and rank."""

import contextlib
import json
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from compat._engine import registry
from compat._engine.errors import CannotProbe
from compat._engine.probes import Job, Outcome


def _plain(value: Any) -> Any:
    """A value that can be compared and shown: tensors become lists, and floats are rounded."""
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float):
        return round(value, 4)
    return value if isinstance(value, int | str | None) else str(value)


def _run_rank(job: Job, rank: int, folder: str) -> Outcome:
    probe = job.patch.probe
    try:
        for patch in job.apply:
            registry.register(patch)
            registry.apply(patch.name, strict=True)
        if probe.ranks:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=probe.ranks)
        torch.manual_seed(0)
        got, want = _plain(probe.run()), _plain(probe.want)
        if probe.ranks:
            dist.barrier()
    except CannotProbe as reason:
        return Outcome("cannot run", str(reason))
    except Exception as error:
        message = " ".join(str(error).split())[:300]
        return Outcome("wrong", f"raised {type(error).__name__}: {message}", traceback.format_exc())
    return Outcome("right", f"got {got}") if got == want else Outcome("wrong", f"got {got}, not {want}")


def _report_rank(job: Job, rank: int, folder: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    Path(folder, f"rank{rank}").write_bytes(pickle.dumps(_run_rank(job, rank, folder)))


def _run_job(job: Job) -> Outcome:
    probe, fork = job.patch.probe, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ranks = [fork.Process(target=_report_rank, args=(job, r, folder)) for r in range(probe.ranks or 1)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + probe.timeout
        outcomes = []
        for rank, process in enumerate(ranks):
            process.join(max(deadline - time.monotonic(), 0))
            if process.is_alive():
                process.kill()
                process.join()
                outcomes.append(Outcome("wrong", f"did not finish in {probe.timeout} s"))
            elif process.exitcode:
                outcomes.append(Outcome("wrong", f"died with exit code {process.exitcode}"))
            else:
                outcomes.append(pickle.loads(Path(folder, f"rank{rank}").read_bytes()))
    return next((outcome for outcome in outcomes if outcome.result != "right"), outcomes[0])


def main() -> None:
    # Whatever a probe prints must not mix with the results.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    logging.getLogger("compat").setLevel(logging.ERROR)
    jobs: list[Job] = pickle.load(sys.stdin.buffer)
    registry.revert_all()  # importing a downstream patch may have applied something
    with contextlib.suppress(ImportError):  # only a warm-up; a probe that needs these says so itself
        import torch._inductor.compile_fx
        import torch.distributed.fsdp  # noqa: F401
    for job in jobs:
        print(json.dumps(asdict(_run_job(job))), file=results, flush=True)


if __name__ == "__main__":
    main()
