"""`nox -l` lists the sessions. Add `-- --delete-env` to remove each environment after use."""

import contextlib
import json
import runpy
import shutil
from collections.abc import Iterator
from pathlib import Path

import nox

ROOT = Path(__file__).parent
RELEASES = runpy.run_path(str(ROOT / "compat/_engine/versions.py"))["TESTED_RELEASES"]
TORCH = {release.rpartition(".")[0]: release for release in RELEASES}
GROUPS = nox.project.load_toml(ROOT / "pyproject.toml")["dependency-groups"]
PYTHON = "3.11"
# This release runs every integration test. The others run those marked every_release.
INTEGRATION = "2.9"
BENCHMARKED = "2.13"
# The oldest release whose wheel is built for CUDA 13, which the simulated device answers for.
SIMULATED = "2.11"
# The releases on which `check` is compared with what real torch does. The packages are used on the last.
COMPARED = ["2.6", "2.11", "2.16"]
# The oldest transformers that the `huggingface` extra allows, in place of the newest.
WITH_OLDEST_TRANSFORMERS = [
    "transformers==5.17.0" if name.startswith("transformers") else name for name in GROUPS["integration"]
]
# The releases whose conda-forge builds carry torch's `test` folder.
WITH_TESTS = ["2.6", "2.7"]

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.envdir = str(Path.home() / ".cache/torch-compat-shim/nox")
nox.options.sessions = ["lint", "types", f"tests-torch{INTEGRATION}"]


@contextlib.contextmanager
def environment(session: nox.Session, *requirements: str) -> Iterator[list[str]]:
    """Install the built package beside `requirements`. Yields the arguments that are not ours."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # or each of the tests' processes would compile torch anew
    try:
        shutil.rmtree(ROOT / "build/lib", ignore_errors=True)  # setuptools would ship deleted files from it
        session.install(
            "--reinstall-package=torch-compat-shim", ".", *requirements, env={"DS_BUILD_OPS": "0"}
        )
        yield [word for word in session.posargs if word not in ("--delete-env", "--integration")]
    finally:
        if "--delete-env" in session.posargs:
            shutil.rmtree(session.virtualenv.location)


def pytest(session: nox.Session, *arguments: str, **options: object) -> None:
    session.run("pytest", "-n2", "--dist=loadfile", *arguments, env={"OMP_NUM_THREADS": "1"}, **options)


def add_test_session(minor: str, release: str) -> None:
    @nox.session(name=f"tests-torch{minor}", tags=["tests"], python=PYTHON)
    def tests(session: nox.Session) -> None:
        """Run the suite on one torch release."""
        everything = minor == INTEGRATION or "--integration" in session.posargs
        # Torch 2.6 cannot trace the newest transformers. The short run tests that its blocks run as before.
        libraries = WITH_OLDEST_TRANSFORMERS if everything and minor == "2.6" else GROUPS["integration"]
        with environment(session, f"torch=={release}", *GROUPS["test"], *libraries) as arguments:
            selection = [] if everything else ["-m", "every_release or not integration"]
            pytest(session, f"--expect-torch={release}", *selection, *arguments)


for minor, release in TORCH.items():
    add_test_session(minor, release)


@nox.session(name="simulated-cuda", python=PYTHON)
def simulated_cuda(session: nox.Session) -> None:
    """Run torch's CUDA code on a device that computes nothing, and test structure and memory."""
    requirements = [f"torch=={TORCH[SIMULATED]}", *GROUPS["test"], *GROUPS["integration"]]
    with environment(session, *requirements) as arguments:
        launcher = ["python", "tests/simulated_cuda/run.py", "-m", "pytest", "-n2", "--dist=loadfile"]
        only_these = "--override-ini=testpaths=tests/simulated_cuda"  # unless the arguments name others
        session.run(*launcher, only_these, "--require-gpu", *arguments, env={"OMP_NUM_THREADS": "1"})


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*GROUPS["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session(python=PYTHON)
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    with environment(session, f"torch=={TORCH[INTEGRATION]}", *GROUPS["types"]):
        session.run("mypy")


@nox.session(python=PYTHON)
def bench(session: nox.Session) -> None:
    """Run the Hugging Face benchmark, or another, such as `-- long_context`. Or add `-- --simulated`."""
    is_simulated = "--simulated" in session.posargs
    release = TORCH[SIMULATED if is_simulated else BENCHMARKED]
    with environment(session, f"torch=={release}", *GROUPS["bench"], *GROUPS["integration"]) as given:
        arguments = [word for word in given if word != "--simulated"]
        name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "huggingface"
        launcher = ["tests/simulated_cuda/run.py"] * is_simulated
        session.run("python", *launcher, "-m", f"benchmarks.{name}", *arguments)


def _sweep(session: nox.Session, module: str) -> None:
    requirements = [f"torch=={TORCH[INTEGRATION]}", *GROUPS["test"], *GROUPS["integration"]]
    with environment(session, *requirements, "timm") as names:  # for Gemma 3n's image tower
        session.run("python", "-m", module, *names, env={"PYTHONPATH": "tests:examples"})


@nox.session(python=PYTHON)
def families(session: nox.Session) -> None:
    """Try a tiny model of each family in transformers, and write docs/families.md."""
    _sweep(session, "support.families")


@nox.session(name="families-on-ranks", python=PYTHON)
def families_on_ranks(session: nox.Session) -> None:
    """Split those models' sequences over 2 and 4 ranks, and write docs/families-on-ranks.md."""
    _sweep(session, "support.shared_families")


@nox.session(name="oldest-transformers", python=PYTHON)
def oldest_transformers(session: nox.Session) -> None:
    """Test `compat.huggingface` on the oldest transformers that its extra allows."""
    requirements = [f"torch=={TORCH[INTEGRATION]}", *GROUPS["test"], *WITH_OLDEST_TRANSFORMERS]
    with environment(session, *requirements) as arguments:
        pytest(session, "tests/huggingface", *arguments)


@nox.session(python=PYTHON)
def packaging(session: nox.Session) -> None:
    """Install the wheel, the sdist and the git URL outside the checkout, and use each."""
    requirements = [f"torch=={TORCH[INTEGRATION]}", "uv", *GROUPS["test"], *GROUPS["types"]]
    with environment(session, *requirements) as arguments:
        session.run("pytest", "tests/packaging", *arguments)


@nox.session(name="lower-bounds", python="3.10")
def lower_bounds(session: nox.Session) -> None:
    """Run the suite on the oldest Python, and the oldest release of each dependency, that we declare."""
    project = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["deepspeed"]
    oldest = [requirement.replace(">=", "==") for requirement in declared]
    models = ["transformers==4.51.3", "accelerate"]  # runs on this Python, and this torch can trace it
    with environment(session, *oldest, *GROUPS["test"], *models) as arguments:
        pytest(session, f"--expect-torch={RELEASES[0]}", "-m", "every_release or not integration", *arguments)


@nox.session(name="next-torch")
def next_torch(session: nox.Session) -> None:
    """Judge each patch on any torch: `-- torch==2.17.0`, or uv's arguments for a nightly."""
    requirement = [word for word in session.posargs if word != "--delete-env"] or ["--upgrade", "torch"]
    with environment(session, "numpy", "setuptools", *requirement):
        session.run("torch-compat", "doctor", "--all")


@nox.session(name="third-party", python=PYTHON)
@nox.parametrize("minor", [INTEGRATION, list(TORCH)[-1]])
def third_party(session: nox.Session, minor: str) -> None:
    """Run torch's OpInfo samples and transformers' training tests, with and without the patches."""
    extras = ["pip", "expecttest", "parameterized", *GROUPS["test"], *GROUPS["integration"]]
    extras += GROUPS["optimizers"]
    with environment(session, f"torch=={TORCH[minor]}", *extras) as arguments:
        (transformers,) = (name for name in GROUPS["integration"] if name.startswith("transformers"))
        folder = Path(session.create_tmp())
        download = [
            "download",
            "--no-deps",
            "--no-binary=transformers",
            "--no-build-isolation",
            "-qd",
            str(folder),
        ]
        session.run("pip", *download, transformers)
        shutil.unpack_archive(folder / f"{transformers.replace('==', '-')}.tar.gz", folder)
        session.env["TRANSFORMERS_SOURCE"] = str(folder / transformers.replace("==", "-"))
        pytest(session, "--dist=load", "--override-ini=addopts=", "tests/third_party", *arguments)


@nox.session(name="torch-suite", python=PYTHON)
@nox.parametrize("minor", WITH_TESTS, ids=WITH_TESTS)
def torch_suite(session: nox.Session, minor: str) -> None:
    """Run torch's own tests with the patches, and fail on any that only stock passes. Needs micromamba."""
    extras = ["expecttest", "pytest-timeout", "optree", "psutil", *GROUPS["test"]]
    with environment(session, f"torch=={TORCH[minor]}", *extras) as words:
        prefix = Path(session.create_tmp()).resolve() / "conda"
        build = f"pytorch={TORCH[minor]}=cpu_mkl_py312*"
        session.run(
            "micromamba", "create", "-qyp", str(prefix), "-cconda-forge", "--no-deps", build, external=True
        )
        (record,) = prefix.glob("conda-meta/pytorch-*.json")
        folder = Path(json.loads(record.read_text())["extracted_package_dir"], "info/test/test")
        session.run("python", "tests/torch_suite/run.py", str(folder), *words, env={"OMP_NUM_THREADS": "1"})


@nox.session(name="old-packages", python=PYTHON)
def old_packages(session: nox.Session) -> None:
    """Use packages from the time of torch 2.6 with and without the patches, and hold `check` to the truth."""
    requirements = [*GROUPS["test"], *GROUPS["old-packages"]]
    with environment(session, f"torch=={TORCH[COMPARED[0]]}", *requirements) as arguments:
        session.env.update(OMP_NUM_THREADS="1", COMPARISONS=str(Path(session.create_tmp()).resolve()))
        for minor in COMPARED:
            session.install(f"torch=={TORCH[minor]}", *requirements, env={"DS_BUILD_OPS": "0"})
            session.run(
                "python", "tests/old_packages/compare.py", f"{session.env['COMPARISONS']}/{minor}.json"
            )
        session.run("pytest", "-s", "--override-ini=testpaths=tests/old_packages", *arguments)


@nox.session(python=PYTHON)
def drift(session: nox.Session) -> None:
    """Measure what each release changed, and what `written_for` keeps. Writes docs/behaviour-changes.md."""
    oldest, *later = TORCH
    with environment(session, f"torch=={TORCH[oldest]}", "expecttest", "numpy", "onnxscript", "setuptools"):
        folder = session.create_tmp()
        session.run("python", "tests/drift/record.py", folder)
        for minor in later:
            session.install(f"torch=={TORCH[minor]}")
            session.run("python", "tests/drift/record.py", folder)
            session.run("python", "tests/drift/record.py", folder, oldest)
        session.run("python", "tests/drift/table.py", folder)


@nox.session(python=PYTHON)
@nox.parametrize("minor", list(TORCH), ids=list(TORCH))
def index(session: nox.Session, minor: str) -> None:
    """Read one release's names and signatures into the index that `check` uses."""
    with environment(session, f"torch=={TORCH[minor]}", "numpy", "setuptools", "tensorboard"):
        session.run("python", "-m", "compat._check.index", "compat/_check/index.json.xz")


@nox.session(name="support-table", python=PYTHON)
def support_table(session: nox.Session) -> None:
    """Write docs/support.md and docs/patches.md from the patches' declarations and docstrings."""
    with environment(session, f"torch=={TORCH[INTEGRATION]}"):
        session.run("python", "docs/support_table.py")
