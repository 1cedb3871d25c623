"""Step time and peak memory of compat.zero3, beside eager ZeRO-3 and DeepSpeed's `engine.compile()`.

Runs two gloo ranks on the CPU, on Linux: python -m benchmarks.zero3 [--buckets small] [--json]
"""

import argparse
import ctypes
import functools
import json
import os
import re
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from examples.deepspeed_on_cpu import prepare_deepspeed
from examples.local_ranks import launch

CONTENDERS = ("eager", "engine.compile", "compat.zero3")
BUCKETS = {
    "default": {},
    "small": {
        "stage3_prefetch_bucket_size": 500_000,
        "reduce_bucket_size": 500_000,
        "stage3_max_reuse_distance": 0,
    },
}
VOCABULARY = 1024
WARM_UP_STEPS = 4  # eager ZeRO-3 and compat.zero3 both learn the order of weights first
M_MMAP_THRESHOLD = -3


def build(contender, options):
    import deepspeed
    import transformers

    import compat.zero3

    prepare_deepspeed()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=options.width,
            intermediate_size=options.width * 43 // 16,
            num_hidden_layers=options.layers,
            num_attention_heads=4,
            use_cache=False,
        )
    )
    zero = {"stage": 3, **BUCKETS[options.buckets], **json.loads(options.zero)}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )
    if contender == "engine.compile":
        engine.compile(backend=options.backend)
    elif contender == "compat.zero3":
        compat.zero3.compile(engine, backend=options.backend, fullgraph=True)
    return engine


def step(engine, number, options):
    """The loss and the times. CPU time, of all this rank's threads, suffers least from a busy machine."""
    generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
    ids = torch.randint(VOCABULARY, (1, options.tokens), generator=generator)
    dist.barrier()
    start, cpu_start = time.perf_counter(), time.process_time()
    loss = engine(input_ids=ids, labels=ids).loss
    forward_end = time.perf_counter()
    engine.backward(loss)
    backward_end = time.perf_counter()
    engine.step()
    end = time.perf_counter()
    seconds = {
        "step_ms": end - start,
        "forward_ms": forward_end - start,
        "backward_ms": backward_end - forward_end,
        "optimizer_ms": end - backward_end,
        "cpu_ms": time.process_time() - cpu_start,
    }
    return loss.item(), {name: 1e3 * value for name, value in seconds.items()}


def warmed_up(contender, options):
    engine = build(contender, options)
    for number in range(WARM_UP_STEPS):
        step(engine, number, options)
    return engine


def measure_time(options):
    engines = {contender: warmed_up(contender, options) for contender in options.contenders}
    steps = {contender: [] for contender in engines}
    for number in range(WARM_UP_STEPS, WARM_UP_STEPS + options.steps):
        for contender, engine in engines.items():  # in turn, so that noise falls on all alike
            steps[contender].append(step(engine, number, options))
    results = {}
    for contender, rows in steps.items():
        losses, times = zip(*rows, strict=True)
        results[contender] = {name: statistics.median(row[name] for row in times) for name in times[0]}
        results[contender]["loss_error"] = max(
            abs(a - b[0]) for a, b in zip(losses, steps["eager"], strict=True)
        )
    return results


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_memory(options):
    """How far the resident high-water mark rises above the level between steps, gloo's buffers included."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 16384)  # so that a freed tensor leaves the resident set
    results = {}
    for contender in options.contenders:
        engine = warmed_up(contender, options)
        peaks = []
        for number in range(5):
            libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = resident_mib("VmRSS")
            step(engine, number, options)
            peaks.append(resident_mib("VmHWM") - before)
        results[contender] = statistics.median(peaks)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--buckets", default="default", choices=BUCKETS, help="DeepSpeed's bucket sizes")
    parser.add_argument("--zero", default="{}", help="JSON to add to DeepSpeed's zero_optimization section")
    parser.add_argument("--skip", action="append", default=[], choices=(*CONTENDERS[1:], "memory"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.contenders = [contender for contender in CONTENDERS if contender not in options.skip]

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    results = launch(functools.partial(measure_time, options), timeout=3600)[0]
    peaks = (
        [] if "memory" in options.skip else launch(functools.partial(measure_memory, options), timeout=3600)
    )
    for contender, result in results.items():
        result["speedup"] = results["eager"]["step_ms"] / result["step_ms"]
        if peaks:
            result["peak_mib"] = max(rank[contender] for rank in peaks)
    if options.json:
        print(json.dumps(results))
        return
    print(f"{'torch ' + torch.__version__:20}", *(f"{column:>12}" for column in results["eager"]))
    for contender, result in results.items():
        print(f"{contender:20}", *(f"{value:12.4g}" for value in result.values()))


if __name__ == "__main__":
    main()
