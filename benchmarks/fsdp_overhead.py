"""Step time of healthy jobs with `apply_all()`, as a ratio to stock torch in the same processes.

    python -m benchmarks.fsdp_overhead [--rounds N] [--job fsdp|ddp|compile]...

Each round builds and times a stock job, a patched job and a second stock job, in rotating order. The figure
is the median of the rounds' ratios. The second stock job, the control, shows the noise.
"""

import argparse
import functools
import gc
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import compat
from examples.fsdp_job import sharded_llama, train_step
from examples.healthy_jobs import Job
from examples.local_ranks import launch, rank_device

_VARIANTS = ["stock", "patched", "control"]

_WARM_UP, _TIMED = 5, 9

# Takes a seed.
Step = Callable[[int], object]


def _fsdp(_: str) -> Step:
    model, optimizer = sharded_llama(rank_device(), width=64, layers=4)
    return lambda seed: train_step(model, optimizer, seed, length=64)


def _ddp(_: str) -> Step:
    job = Job(rank_device(), ddp=True, width=64, layers=4)
    return lambda seed: job.step(2 * seed + dist.get_rank(), length=64)


@functools.cache
def _backend(variant: str) -> Callable[..., Any]:
    """A backend object of its own gives each variant its own graph, compiled in its first round."""
    from torch._inductor.compile_fx import compile_fx

    return lambda graph, inputs: compile_fx(graph, inputs)


def _compiled(variant: str) -> Step:
    logging.getLogger("compat").setLevel(logging.ERROR)  # that compiled functions keep their graphs
    job = Job(rank_device(), width=64, layers=4)
    job.forward = torch.compile(job.model, backend=_backend(variant))
    return lambda seed: job.step(seed, length=64)


_JOBS = {"fsdp": (_fsdp, 2), "ddp": (_ddp, 2), "compile": (_compiled, 1)}


def _median_step(step: Step) -> float:
    gc.collect()
    seconds = []
    for seed in range(_WARM_UP + _TIMED):
        dist.barrier()
        start = time.perf_counter()
        step(seed)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[_WARM_UP:])


def _time_rounds(build: Callable[[str], Step], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
    for number in range(rounds):
        for variant in _VARIANTS[number % 3 :] + _VARIANTS[: number % 3]:
            if variant == "patched":
                compat.apply_all(strict=True)
            elif rank_device().type == "cpu":
                compat.apply("gloo_avg")  # where it is selected, no FSDP2 job on gloo is healthy without it
            seconds[variant].append(_median_step(build(variant)))  # some patches follow a job from its start
            compat.revert_all()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Step time with apply_all(), against stock torch.")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--job", action="append", choices=_JOBS, help="default: each of them")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"torch {torch.__version__}, {rounds} rounds")
    for name in arguments.job or _JOBS:
        build, world = _JOBS[name]
        timed = functools.partial(_time_rounds, build, rounds)
        seconds = launch(timed, world=world, timeout=600 + 5 * rounds)[0]
        print(f"{name}, world size {world}: stock step {statistics.median(seconds['stock']) * 1e3:.1f} ms")
        for variant in ("patched", "control"):
            ratios = (own / stock for own, stock in zip(seconds[variant], seconds["stock"], strict=True))
            print(f"    {variant} / stock: {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    main()
