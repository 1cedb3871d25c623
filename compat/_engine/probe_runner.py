"""The child process that runs probes. Each probe and rank gets a fresh process from it."""

import contextlib
import importlib
import json
import logging
import multiprocessing
import os
import pickle
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from compat._engine import registry
from compat._engine.errors import CannotProbe
from compat._engine.probes import Job, Outcome

_NO_DISTRIBUTED = Outcome("cannot run", "this torch was built without torch.distributed")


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


def _import_what_probes_use() -> None:
    for name in ["torch._inductor.compile_fx", "torch.distributed.fsdp"]:
        with contextlib.suppress(Exception):  # a probe that needs it reports the error itself
            importlib.import_module(name)


def _join_group(ranks: int, rank: int, folder: str) -> None:
    try:
        store = dist.FileStore(os.path.join(folder, "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    except (RuntimeError, ValueError) as error:
        raise CannotProbe(f"a gloo group does not start here: {error}") from error


def _run_rank(job: Job, rank: int, folder: str) -> Outcome:
    probe = job.patch.probe
    try:
        for patch in job.apply:
            registry.patches[patch.name] = patch  # a copy, which need not equal the one that was imported
            registry.apply(patch.name, strict=True)
        if probe.ranks:
            _join_group(probe.ranks, rank, folder)
        torch.manual_seed(0)
        got, want = _plain(probe.run()), _plain(probe.want)
        if probe.ranks:
            dist.barrier()
    except CannotProbe as reason:
        return Outcome("cannot run", str(reason))
    except Exception as error:
        if not dist.is_available() and re.search(r"torch\Wdistributed|c10d", traceback.format_exc()):
            return _NO_DISTRIBUTED
        message = " ".join(str(error).split())[:300]
        return Outcome("wrong", f"raised {type(error).__name__}: {message}", traceback.format_exc())
    return Outcome("right", f"got {got}") if got == want else Outcome("wrong", f"got {got}, not {want}")


def _report_rank(job: Job, rank: int, folder: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    warnings.simplefilter("ignore")
    logging.getLogger("compat").setLevel(logging.ERROR)
    registry.revert_all()  # importing a downstream patch may have applied something
    _import_what_probes_use()
    Path(folder, f"rank{rank}").write_bytes(pickle.dumps(_run_rank(job, rank, folder)))


def _fastest_safe_context() -> Any:
    """A process cannot use an accelerator, nor compile, if it was forked from one that has touched it."""
    if not hasattr(os, "fork"):
        return multiprocessing.get_context("spawn")
    if torch.accelerator.is_available():
        # Only torch itself: importing Inductor touches CUDA on some releases, as may a downstream patch.
        multiprocessing.set_forkserver_preload(["torch"])
        return multiprocessing.get_context("forkserver")
    _import_what_probes_use()  # once for all the forks
    return multiprocessing.get_context("fork")


def _run_job(job: Job, context: Any) -> Outcome:
    probe = job.patch.probe
    edits_distributed = any(edit.module.startswith("torch.distributed") for edit in job.patch.edits)
    if (probe.ranks or edits_distributed) and not dist.is_available():
        return _NO_DISTRIBUTED
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ranks = [context.Process(target=_report_rank, args=(job, r, folder)) for r in range(probe.ranks or 1)]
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
    jobs: list[Job] = pickle.load(sys.stdin.buffer)
    context = _fastest_safe_context()
    for job in jobs:
        print(json.dumps(_run_job(job, context)._asdict()), file=results, flush=True)


if __name__ == "__main__":
    main()
