"""Measure contenders side by side. Each has a process and an empty compile cache, and they take turns."""

import contextlib
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Rows = dict[str, dict[str, Any]]
# In a contender's process: its `model`, and a function that gives its `loss`.
worker: dict[str, Any] = {}


def timed_step() -> float:
    worker["model"].zero_grad()
    start = time.perf_counter()
    (loss := worker["loss"]()).backward()
    if loss.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def executed_flops() -> int:
    """Of the matmuls and attention kernels that a step really calls."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        timed_step()
    total = 0
    for event in profiler.events():
        name, shapes = event.name.removeprefix("aten::"), event.input_shapes
        if event.cpu_parent and event.cpu_parent.name.startswith("aten::_scaled_dot_product"):
            continue
        if any(child.name == "PythonDispatchMode" for child in event.cpu_children):
            continue  # a selective checkpoint, which calls the op in turn or has its result
        if name in ("mm", "bmm", "addmm", "addmm_"):
            left, right = shapes[1:3] if name.startswith("add") else shapes[:2]
            total += 2 * math.prod(left) * right[-1]
        elif name == "_grouped_mm" and not any("mm" in child.name for child in event.cpu_children):
            total += 2 * math.prod(shapes[0]) * shapes[1][-1]
        elif name.startswith("_scaled_dot_product"):
            query, key = shapes[1:3] if "backward" in name else shapes[:2]
            total += 2 * math.prod(query) * key[-2] * (5 if "backward" in name else 2)
    return total


def _with_cache(cache: str, measure: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    return measure(name)


def compare(
    names: Iterable[str],
    measure: Callable[[str], dict[str, Any]],
    rounds: int,
    *,
    one_at_a_time: bool = False,
) -> Rows:
    """`measure` fills in `worker`. `one_at_a_time` is for models of which the device holds only one."""
    rows, workers, times = {}, {}, defaultdict[str, list[float]](list)
    with contextlib.ExitStack() as stack:
        for name in names:
            print(f"measuring {name}", flush=True)
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            rows[name] = workers[name].submit(_with_cache, cache, measure, name).result()
            if one_at_a_time:
                times[name] = [workers[name].submit(timed_step).result() for _ in range(rounds)]
                stack.close()
        for _, name in itertools.product(range(0 if one_at_a_time else rounds), rows):
            times[name].append(workers[name].submit(timed_step).result())
    for name, row in rows.items():
        row["step_s"] = statistics.median(times[name] or [math.nan])
    return rows


def draw(rows: Rows, ours: Callable[[str], bool], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    longest, highest = (max(row[key] for row in rows.values()) for key in ("step_s", "peak_mib"))
    height = -highest
    for name, row in sorted(rows.items(), key=lambda item: item[1]["peak_mib"]):
        point, colour = (row["step_s"], row["peak_mib"]), "tab:red" if ours(name) else "dimgray"
        height = max(point[1], height + 0.055 * highest)  # clear of the label below
        axes.scatter(*point, 40, colour, zorder=3)
        line = {"arrowstyle": "-", "color": colour, "alpha": 0.4, "relpos": (0, 0.5)}
        axes.annotate(name, point, (1.06 * longest, height), color=colour, va="center", arrowprops=line)
    axes.set(xlabel="step time (s)", ylabel="peak memory (MiB)", title=title)
    axes.set(xlim=(0, 1.04 * longest), ylim=(0, 1.05 * max(highest, height)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
