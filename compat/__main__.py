"""The command line: `python -m compat`, also installed as `torch-compat`."""

import argparse
import importlib
import json
import sys
from dataclasses import asdict

from compat._engine import probes, registry, report, versions
from compat._engine.errors import PatchError


def _status(arguments: argparse.Namespace) -> int:
    table = registry.status(arguments.torch)
    print(json.dumps(table.as_dict(), indent=2, default=str) if arguments.json else table)
    return 0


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
    examined, findings = probes.examine(patches), []
    for number in range(1, len(patches) + 1):
        print(f"[{number}/{len(patches)}] ", end="", file=progress, flush=True)
        findings.append(next(examined))
        print(findings[-1], file=progress, flush=True)
    failed = [finding.patch.name for finding in findings if finding.verdict in ("broken", "missed")]
    print(f"Does not hold: {', '.join(failed)}" if failed else "No patch is broken.", file=progress)
    if arguments.json:
        results = {
            f.patch.name: {
                "verdict": f.verdict,
                "stock": asdict(f.stock),
                "patched": f.patched and asdict(f.patched),
                "workaround": f.patch.workaround,
            }
            for f in findings
        }
        print(json.dumps({**report.environment(version), "ok": not failed, "patches": results}, indent=2))
    return int(bool(failed))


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

    parser = argparse.ArgumentParser(prog="torch-compat", description="Versioned patches for torch.")
    commands = parser.add_subparsers(required=True)
    status = commands.add_parser(
        "status", parents=[reporting], help="show which patches are selected (default)"
    )
    status.add_argument("--torch", metavar="VERSION", help="for a release other than the installed one")
    status.set_defaults(command=_status)
    doctor = commands.add_parser("doctor", parents=[reporting], help="run the probes, stock and patched")
    doctor.add_argument("names", nargs="*", metavar="NAME", help="default: every selected patch")
    doctor.add_argument("--all", action="store_true", help="also the patches that are not selected")
    doctor.set_defaults(command=_doctor)
    return parser


def main() -> int:
    words = sys.argv[1:]
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "status")
    arguments = _parser().parse_args(words)
    try:
        for module in arguments.imports:
            importlib.import_module(module)
        return int(arguments.command(arguments))
    except (ValueError, ImportError, PatchError) as error:
        print(f"torch-compat: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
