"""Peak memory against step time, for every way to train on long sequences under Inductor.

Each contender has a process and an empty compile cache of its own. Their timed steps take turns.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.contenders import BASELINE, CONTENDERS, DEVICE, MODELS, build_model, contender
from compat.long_context import plans
from examples.peak import peak_bytes

_worker: dict[str, Any] = {}


def timed_step() -> float:
    _worker["model"].zero_grad()
    start = time.perf_counter()
    _worker["run"](*_worker["batch"]).backward()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def executed_flops() -> int:
    """Of the matmuls and attention kernels that a step really calls."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        timed_step()
    total = 0
    for event in profiler.events():
        name, shapes = event.name.removeprefix("aten::"), event.input_shapes
        if event.cpu_parent and "scaled_dot_product" in event.cpu_parent.name:
            continue
        if name in ("mm", "bmm", "addmm", "addmm_"):
            left, right = shapes[1:3] if name.startswith("add") else shapes[:2]
            total += 2 * math.prod(left) * right[-1]
        elif name.startswith("_scaled_dot_product"):
            query, key = shapes[1:3] if "backward" in name else shapes[:2]
            total += 2 * math.prod(query) * key[-2] * (5 if "backward" in name else 2)
    return total


def compile_and_measure(name: str, model_name: str, sequence: int, cache: str) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.compile(lambda x: x.sin().sum())(torch.ones(64, device=DEVICE))  # Inductor's one-time set-up
    checkpointing, set_up = contender(name)
    set_up()
    torch.manual_seed(0)
    model = build_model(model_name, sequence, checkpointing).to(DEVICE)
    batch = [torch.randint(2048, (1, sequence), device=DEVICE) for _ in range(2)]
    _worker.update(model=model, batch=batch, run=torch.compile(model, fullgraph=True, dynamic=False))
    first_step = timed_step()
    model.zero_grad()
    peak = peak_bytes(timed_step, DEVICE)
    got = torch.cat([p.grad.flatten() for p in model.parameters()])
    want = torch.cat([g.flatten() for g in torch.autograd.grad(model(*batch), list(model.parameters()))])
    return {
        "peak_mib": peak / 2**20,
        "predicted_mib": plans()[-1].predicted_peak / 2**20 if plans() else math.nan,
        "flops": executed_flops(),
        "first_step_s": first_step,
        "gradient_error": float((got - want).norm() / want.norm()),
    }


def compare(names: list[str], model: str, sequence: int, rounds: int) -> dict[str, dict[str, Any]]:
    rows, workers = {}, {}
    with contextlib.ExitStack() as stack:
        for number, name in enumerate(names, 1):
            print(f"[{number}/{len(names)}] {model}, sequence {sequence}: compiling {name}", flush=True)
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            rows[name] = workers[name].submit(compile_and_measure, name, model, sequence, cache).result()
        print(f"timing {rounds} rounds", flush=True)
        times = [{name: workers[name].submit(timed_step).result() for name in names} for _ in range(rounds)]
    for name, row in rows.items():
        row["step_s"] = statistics.median(times_of_round[name] for times_of_round in times)
        row["compile_s"] = row.pop("first_step_s") - row["step_s"]
    return rows


def print_table(rows: dict[str, dict[str, Any]]) -> None:
    baseline = rows.get(BASELINE) or next(iter(rows.values()))
    fewest_flops = min(row["flops"] for row in rows.values())
    print("| | Peak MiB | Ratio | Predicted | Extra FLOPs | Step s | Ratio | Compile s | Gradient error |")
    print("|---" * 9 + "|")
    for name, row in rows.items():
        print(
            f"| {name} | {row['peak_mib']:.0f} | {row['peak_mib'] / baseline['peak_mib']:.2f} "
            f"| {row['predicted_mib']:.0f} | {row['flops'] / fewest_flops - 1:.1%} "
            f"| {row['step_s']:.2f} | {row['step_s'] / baseline['step_s']:.2f} "
            f"| {row['compile_s']:.0f} | {row['gradient_error']:.0e} |".replace("| nan ", "| "),
            flush=True,
        )


def draw(rows: dict[str, dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for (name, row), marker in zip(rows.items(), "os^vDPX*" * len(rows), strict=False):
        colour = "tab:red" if name.startswith("min_cut") else "tab:gray"
        axes.scatter(row["step_s"], row["peak_mib"], 70, colour, marker=marker, label=name)
    axes.set(xlabel="step time (s)", ylabel="peak memory (MiB)", title=title, ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[2048, 4096])
    parser.add_argument("--model", choices=MODELS, default="reference")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="for the charts and the JSON"
    )
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for sequence in arguments.sequences:
        rows = compare(arguments.only, arguments.model, sequence, arguments.rounds)
        title = f"{arguments.model} model, sequence {sequence}, torch {torch.__version__}, {DEVICE.type}"
        print(title)
        print_table(rows)
        stem = arguments.output / f"{arguments.model}-{sequence}"
        stem.with_suffix(".json").write_text(json.dumps(rows, indent=2))
        draw(rows, title, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
