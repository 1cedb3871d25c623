"""Run two bf16 benchmarks and the CUDA-critical tests on this host's GPU, within a time limit.

It needs no install and no network. The report is written as the stages run, so it survives a lost host.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

CHECKOUT = Path(__file__).resolve().parents[1]
# An interrupted stage has this long to say where it was.
GRACE_SECONDS = 10

DESCRIBE_HOST = """
import importlib.metadata, importlib.util, platform, sys, torch

def version(name):
    return next((found.version for found in importlib.metadata.distributions(name=name)), "absent")

print("Python", platform.python_version())
for name in "torch triton transformers wrapt pytest deepspeed peft".split():
    print(name, version(name))
needed = "wrapt packaging transformers accelerate pytest xdist hypothesis".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"missing: {', '.join(missing)}. Without a network, put the unzipped wheels on PYTHONPATH")
if not torch.cuda.is_available():
    sys.exit("torch finds no CUDA device")
for index in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(index)
    print(f"GPU {index}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
"""


@dataclass(frozen=True)
class Stage:
    name: str
    python_arguments: list[str]
    # Of the whole limit. Time that a stage leaves goes to the last.
    largest_share: float = 1.0
    needed_by_the_rest: bool = False


def run_until(command: list[str], deadline: float, report: TextIO, environment: dict[str, str]) -> str:
    """Run `command` with its output in the report. Nothing that it started outlives `deadline`."""
    if (seconds := deadline - time.monotonic() - GRACE_SECONDS) <= 0:
        return "not run: out of time"
    process = subprocess.Popen(
        command, cwd=CHECKOUT, env=environment, stdout=report, stderr=report, start_new_session=True
    )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 1)
        return "stopped: out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with exit code {code}" if code else "passed"


def run_stages(stages: list[Stage], seconds: float, path: Path) -> bool:
    """Whether every stage passed."""
    deadline, outcomes = time.monotonic() + seconds, dict.fromkeys([s.name for s in stages], "not run")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", buffering=1) as report, tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "TORCHINDUCTOR_CACHE_DIR": cache}
        environment["OMP_NUM_THREADS"] = "1"  # the tests' workers take all cores
        environment["USE_HUB_KERNELS"] = "0"  # on a GPU, `from_pretrained` would download them
        for stage in stages:
            print(f"{stage.name}: running, into {path}", flush=True)
            report.write(f"## {stage.name}\n\n")
            started = time.monotonic()
            command = [sys.executable, *stage.python_arguments]
            limit = min(deadline, started + stage.largest_share * seconds)
            outcomes[stage.name] = run_until(command, limit, report, environment)
            report.write(f"\n{stage.name}: {outcomes[stage.name]} ({time.monotonic() - started:.0f} s)\n\n")
            if stage.needed_by_the_rest and outcomes[stage.name] != "passed":
                break
        summary = "".join(f"{name}: {outcome}\n" for name, outcome in outcomes.items())
        report.write(f"## Summary\n\n{summary}")
    print(summary, end="")
    return set(outcomes.values()) == {"passed"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=CHECKOUT / "build/gpu-report.txt")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for all stages together")
    names = ["one-line", "benchmark", "tests"]
    parser.add_argument(
        "--skip", choices=names, action="append", default=[], help="leave its time to the rest"
    )
    parser.add_argument("--one-line", default="", metavar="ARGS", help="as in --one-line='--layers 2'")
    parser.add_argument("--benchmark", default="", metavar="ARGS", help="as in --benchmark='--tokens 8192'")
    parser.add_argument("--tests", default="", metavar="ARGS", help="as in --tests='-k chunk'")
    arguments = parser.parse_args()

    workers = max(1, min(15, len(os.sched_getaffinity(0)) - 1))  # each holds a CUDA context
    tests = ["-m", "pytest", "--require-gpu", "-m", "cuda_critical", "-v", "--tb=short", "--durations=10"]
    tests += ["-p", "support.failures_at_once", f"-n{workers}", "--dist=loadgroup"]
    tests += shlex.split(arguments.tests)
    benchmark = ["-m", "benchmarks.bf16_step", *shlex.split(arguments.benchmark)]
    one_line = ["-m", "benchmarks.one_line", *shlex.split(arguments.one_line)]
    stages = [
        Stage("host", ["-c", DESCRIBE_HOST], needed_by_the_rest=True),
        Stage("one-line", one_line, largest_share=0.4),
        Stage("benchmark", benchmark, largest_share=0.35),
        Stage("tests", tests),
    ]
    stages = [stage for stage in stages if stage.name not in arguments.skip]
    stages[-1] = replace(stages[-1], largest_share=1.0)
    return 0 if run_stages(stages, 60 * arguments.minutes, arguments.report) else 1


if __name__ == "__main__":
    sys.exit(main())
