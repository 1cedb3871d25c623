"""Peak memory against step time, for every way to train on long sequences as one Inductor graph."""

import argparse
import functools
import json
import math
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import BASELINE, CONTENDERS, DEVICE, MODELS, build_model, contender
from benchmarks.turns import Rows, compare, draw, executed_flops, timed_step, worker
from compat.long_context import plans
from examples.peak import peak_bytes


def compile_and_measure(model_name: str, sequence: int, name: str) -> dict[str, Any]:
    torch.compile(lambda x: x.sin().sum())(torch.ones(64, device=DEVICE))  # Inductor's one-time set-up
    checkpointing, set_up = contender(name)
    set_up()
    torch.manual_seed(0)
    model = build_model(model_name, sequence, checkpointing).to(DEVICE)
    batch = [torch.randint(2048, (1, sequence), device=DEVICE) for _ in range(2)]
    compiled = torch.compile(model, fullgraph=True, dynamic=False)
    worker.update(model=model, loss=lambda: compiled(*batch))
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


def measure_all(names: list[str], model: str, sequence: int, rounds: int) -> Rows:
    rows = compare(names, functools.partial(compile_and_measure, model, sequence), rounds)
    for row in rows.values():
        row["compile_s"] = row.pop("first_step_s") - row["step_s"]
    return rows


def print_table(rows: Rows) -> None:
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
        rows = measure_all(arguments.only, arguments.model, sequence, arguments.rounds)
        title = f"{arguments.model} model, sequence {sequence}, torch {torch.__version__}, {DEVICE.type}"
        print(title)
        print_table(rows)
        stem = arguments.output / f"{arguments.model}-{sequence}"
        stem.with_suffix(".json").write_text(json.dumps(rows, indent=2))
        draw(rows, lambda name: name.startswith("min_cut"), title, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
