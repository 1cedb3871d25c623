"""The command line: `python -m compat`, also installed as `torch-compat`."""

import argparse
import ast
import contextlib
import functools
import gc
import importlib
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from compat._engine import launch, probes, registry, report, versions
from compat._engine.declaration import Patch
from compat._engine.errors import PatchError


def _status(arguments: argparse.Namespace) -> int:
    table = registry.status(arguments.torch, arguments.written_for)
    if arguments.json:
        print(json.dumps(table.as_dict(), indent=2, default=str))
    else:
        print(table.table() if arguments.all else table)
    return 0


def _examine_in_detail(patches: list[Patch], out: TextIO) -> list[probes.Finding]:
    examined, findings = probes.examine(patches), []
    for number in range(1, len(patches) + 1):
        print(f"[{number}/{len(patches)}] ", end="", file=out, flush=True)
        findings.append(next(examined))
        print(findings[-1], file=out, flush=True)
    return findings


def _examine_briefly(patches: list[Patch], out: TextIO) -> list[probes.Finding]:
    print(f"Running {len(patches)} probes ", end="", file=out, flush=True)
    findings = []
    for finding in probes.examine(patches):
        findings.append(finding)
        print(".", end="", file=out, flush=True)
    print(f"\n{probes.summary(findings)}", file=out)
    return findings


def _doctor(arguments: argparse.Namespace) -> int:
    version = versions.installed_torch()
    if not versions.is_supported(version):
        raise PatchError(versions.caveat(version))
    patches = [registry.lookup(name) for name in arguments.names] or [
        patch for patch in registry.patches.values() if arguments.all or registry.is_in_range(patch, version)
    ]
    # With --json, standard output holds the result alone.
    progress = sys.stderr if arguments.json else sys.stdout
    print(report.heading(version), file=progress)
    examine = _examine_in_detail if arguments.names or arguments.verbose else _examine_briefly
    findings = examine(patches, progress)
    failed = [finding.patch.name for finding in findings if finding.verdict in ("broken", "missed")]
    print(f"Does not hold: {', '.join(failed)}" if failed else "No patch is broken.", file=progress)
    if arguments.json:
        results = {
            f.patch.name: {
                "verdict": f.verdict,
                "stock": f.stock._asdict(),
                "patched": f.patched and f.patched._asdict(),
                "workaround": f.patch.workaround,
            }
            for f in findings
        }
        print(json.dumps({**report.environment(version), "ok": not failed, "patches": results}, indent=2))
    return int(bool(failed))


def _check(arguments: argparse.Namespace) -> int:
    from compat._check.project import check  # here, so that no other command pays for it

    gc.disable()  # syntax trees hold no cycles, yet would set off the collector again and again
    try:
        found = check(arguments.paths, arguments.torch, arguments.written_for)
    finally:
        gc.enable()
    print(json.dumps(found.as_dict(), indent=2) if arguments.json else found.text(arguments.all))
    if arguments.strict:
        return int(bool(found.findings or found.changes or found.unreadable))
    return int(not all(finding.is_mended for finding in found.findings))


def _fit(arguments: argparse.Namespace) -> int:
    from compat.huggingface._fit import fit

    found = fit(
        arguments.model,
        arguments.tokens,
        arguments.batch_size,
        arguments.dtype,
        arguments.gpu_memory,
        arguments.ranks,
        arguments.lora_rank,
        arguments.sequence_parallel,
        arguments.host_memory,
    )
    print(json.dumps(asdict(found), indent=2) if arguments.json else found)
    return 0


def _prepare_run(arguments: argparse.Namespace, for_script: list[str]) -> Callable[[], None]:
    if not arguments.program:
        raise ValueError("run needs a script, or -m and a module")
    target, *rest = arguments.program
    if not arguments.module and not os.path.isfile(target):
        raise ValueError(f"there is no script {target}")
    if not arguments.module:
        _point_out_shadow(os.path.dirname(os.path.abspath(target)))
    options: dict[str, dict[str, Any]] = {}
    for setting in arguments.settings:
        if not (parts := re.fullmatch(r"(\w+)\.(\w+)=(.+)", setting)):
            raise ValueError(f"--set takes PATCH.OPTION=VALUE, not {setting!r}")
        name, option, value = parts.groups()
        with contextlib.suppress(ValueError, SyntaxError):  # anything else is a string, such as 120MiB
            value = ast.literal_eval(value)
        options.setdefault(name, {})[option] = value
    for name, values in options.items():
        registry.apply(name, **values)
    registry.apply_all(strict=arguments.strict, written_for=arguments.written_for)
    rest[:0] = for_script
    return functools.partial(launch.run, target, rest, as_module=arguments.module, imports=arguments.imports)


def _point_out_shadow(folder: str) -> None:
    found = importlib.machinery.PathFinder.find_spec("compat", [folder])
    if found and found.origin and not Path(found.origin).with_name("_engine").is_dir():
        print(
            f"torch-compat: {found.origin} shadows torch-compat-shim: in a program started from that folder, "
            "`import compat` finds only one of the two. Rename it.",
            file=sys.stderr,
        )


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import a module that registers patches of your own",
    )
    reporting = argparse.ArgumentParser(add_help=False, parents=[shared])
    reporting.add_argument("--json", action="store_true", help="print JSON")
    upgrading = argparse.ArgumentParser(add_help=False)
    upgrading.add_argument(
        "--written-for", metavar="RELEASE", help="the torch whose behaviour the code expects, such as 2.6"
    )

    parser = argparse.ArgumentParser(
        prog="torch-compat", description="Versioned patches for torch.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True)
    status = commands.add_parser(
        "status", parents=[reporting, upgrading], help="show which patches are selected (default)"
    )
    status.add_argument("--torch", metavar="VERSION", help="for a release other than the installed one")
    status.add_argument("--all", action="store_true", help="a line for each patch, with its symptom")
    status.set_defaults(command=_status)
    doctor = commands.add_parser("doctor", parents=[reporting], help="run the probes, stock and patched")
    doctor.add_argument("names", nargs="*", metavar="NAME", help="default: every selected patch")
    doctor.add_argument("--all", action="store_true", help="also the patches that are not selected")
    doctor.add_argument("--verbose", action="store_true", help="each probe's results, as for a NAME")
    doctor.set_defaults(command=_doctor)
    check = commands.add_parser(
        "check", parents=[reporting, upgrading], help="tell on which releases some source breaks"
    )
    check.add_argument("paths", nargs="+", metavar="PATH", help="a Python file, a notebook or a folder")
    check.add_argument("--torch", default="", metavar="RANGE", help="only these releases, such as '>=2.9'")
    check.add_argument(
        "--strict",
        action="store_true",
        help="exit with 1 also for what a patch mends, or a file that cannot be read",
    )
    check.add_argument("--all", action="store_true", help="list every call whose behaviour changed")
    check.set_defaults(command=_check)
    fit = commands.add_parser(
        "fit", parents=[reporting], help="project a Hugging Face model's training memory"
    )
    fit.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder with a config.json")
    fit.add_argument("--tokens", type=int, help="the length of a sequence")
    fit.add_argument(
        "--gpu-memory", metavar="SIZE", help="of one GPU, such as 80GiB: find the longest sequence"
    )
    fit.add_argument(
        "--ranks", type=int, default=1, help="GPUs that FSDP2 shards the model over (default: 1)"
    )
    fit.add_argument(
        "--sequence-parallel", type=int, default=1, help="GPUs that share each sequence (default: 1)"
    )
    fit.add_argument("--host-memory", metavar="SIZE", help="that one GPU's process may pin for offloading")
    fit.add_argument("--lora-rank", type=int, help="train LoRA on all linear layers, and not the weights")
    fit.add_argument("--batch-size", type=int, default=1, help="sequences on one device (default: 1)")
    fit.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    fit.set_defaults(command=_fit)
    run = commands.add_parser(
        "run", parents=[shared, upgrading], allow_abbrev=False, help="apply the patches and run a script"
    )
    run.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="PATCH.OPTION=VALUE",
        help="a patch's option",
    )
    run.add_argument(
        "--huggingface",
        dest="imports",
        action="append_const",
        const="compat.patches._trainer",
        help="give each Trainer's model to compat.huggingface.compile; options: --set huggingface.NAME=VALUE",
    )
    run.add_argument("--strict", action="store_true", help="stop unless every selected patch is in force")
    run.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")
    run.set_defaults(command=None)
    return parser


def main() -> int:
    words = sys.argv[1:]
    # The launchers of deepspeed and torch.distributed.launch put this first, but it is meant for the script.
    for_script = [words.pop(0)] if words and re.match(r"--local[-_]rank=", words[0]) else []
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "status")
    arguments = _parser().parse_args(words)
    _point_out_shadow(os.getcwd())
    sys.path[0] = os.getcwd()  # as under `python -m`, for --import and run -m
    try:
        for module in arguments.imports:
            importlib.import_module(module)
        if arguments.command:
            return int(arguments.command(arguments))
        run_program = _prepare_run(arguments, for_script)
    except (ValueError, ImportError, PatchError) as error:
        print(f"torch-compat: {error}", file=sys.stderr)
        return 2
    run_program()  # outside the `try`: the script's errors are its own
    return 0


if __name__ == "__main__":
    sys.exit(main())
