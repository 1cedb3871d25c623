"""Run torch's own tests with the patches on, and fail if stock torch passes one that then fails."""

import argparse
import fnmatch
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import tomllib

HERE = Path(__file__).parent
MENDED = tomllib.loads((HERE / "mended.toml").read_text())


def run_pytest(folder, file, arguments, *, patched):
    """By test, why it did not pass, or the empty string."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        paths = [HERE / "patched"] if patched else []
        paths += [HERE / "plugins", folder, file.parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "TORCHINDUCTOR_CACHE_DIR": scratch,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        options = ["--noconftest", "-pno:cacheprovider", "--timeout=300", f"--junitxml={report}"]
        options += ["-pforked_ranks"] if "distributed" in file.relative_to(folder).parts else []
        command = [sys.executable, "-P", "-m", "pytest", f"--rootdir={folder}", *options, *arguments]
        finished = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        # With 5, the file has tests for a GPU only.
        if not report.exists() or finished.returncode not in (0, 1, 5):
            sys.exit(f"pytest could not run {file}:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}")
        cases = ElementTree.parse(report).iter("testcase")
    return {
        f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}": "".join(
            f"{child.tag}: {child.get('message')}"
            for child in case
            if child.tag in ("failure", "error", "skipped")
        )
        for case in cases
    }


def lost_tests(folder, file, selection):
    """Stock torch need run only what did not pass. A loss is tried once more, as some tests are flaky."""

    def again(names, patched):
        return (
            run_pytest(folder, file, [f"{file}::{name}" for name in names], patched=patched) if names else {}
        )

    results = run_pytest(folder, file, [str(file), *selection], patched=True)
    stock = again([name for name, problem in results.items() if problem], patched=False)
    repeated = again([name for name, problem in stock.items() if not problem], patched=True)
    lost = {name: problem for name, problem in repeated.items() if problem}
    passed = sum(not problem for problem in (results | repeated).values())
    print(
        f"{file.relative_to(folder)}: {passed} of {len(results)} pass, {len(lost)} only on stock", flush=True
    )
    return lost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the `test` folder of the installed torch release")
    parser.add_argument("words", nargs="*", help="run only the files whose path holds one of these")
    given = parser.parse_args()
    folder, lines = given.folder.resolve(), (HERE / "files.txt").read_text().splitlines()
    chosen = [
        (file, selection)
        for pattern, *selection in filter(None, (shlex.split(line, comments=True) for line in lines))
        for file in folder.glob(pattern)
        if not given.words or any(word in str(file.relative_to(folder)) for word in given.words)
    ]
    if not chosen:
        parser.error(f"{folder} holds none of the chosen files")
    unexplained = 0
    for file, selection in chosen:
        for name, problem in lost_tests(folder, file, selection).items():
            reason = next((MENDED[pattern] for pattern in MENDED if fnmatch.fnmatch(name, pattern)), None)
            print(
                f"  {name} asserts a fault: {reason}" if reason else f"  LOST {name}: {problem[:400]}",
                flush=True,
            )
            unexplained += reason is None
    sys.exit(f"{unexplained} tests pass only on stock torch" if unexplained else 0)


if __name__ == "__main__":
    main()
