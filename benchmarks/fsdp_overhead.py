"""Step time of a healthy FSDP2 job with `apply_all()`, as a ratio to stock torch in the same processes.

    python -m benchmarks.fsdp_overhead [--rounds N]

Each round times a stock step, a patched step and a second stock step of one model, in rotating order. The
figure is the median of the rounds' ratios. The second stock step, the control, shows the noise.
"""

import argparse
import functools
import statistics
import time

import torch
import torch.distributed as dist

import compat
from examples.fsdp_job import sharded_llama, train_step
from examples.local_ranks import launch, rank_device


def _time_rounds(rounds: int) -> dict[str, list[float]]:
    model, optimizer = sharded_llama(rank_device(), width=64, layers=4)
    seconds: dict[str, list[float]] = {"stock": [], "patched": [], "control": []}
    names = list(seconds)
    for number in range(rounds):
        for name in names[number % 3 :] + names[: number % 3]:
            if name == "patched":
                compat.apply_all(strict=True)
            train_step(model, optimizer, number, length=64)  # warms what the switch disturbed
            dist.barrier()
            start = time.perf_counter()
            train_step(model, optimizer, number, length=64)
            seconds[name].append(time.perf_counter() - start)
            compat.revert_all()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Step time of FSDP2 with apply_all(), against stock torch.")
    parser.add_argument("--rounds", type=int, default=45)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    seconds = launch(functools.partial(_time_rounds, rounds), timeout=600 + 5 * rounds)[0]
    print(f"torch {torch.__version__}, 2 ranks, {rounds} rounds")
    print(f"stock step: {statistics.median(seconds['stock']) * 1e3:.1f} ms")
    for name in ("patched", "control"):
        ratio = statistics.median(
            own / stock for own, stock in zip(seconds[name], seconds["stock"], strict=True)
        )
        print(f"{name} / stock: {ratio:.3f}")


if __name__ == "__main__":
    main()
