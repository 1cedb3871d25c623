"""Each way to pin the package works away from the checkout. `nox -s packaging` runs these."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.processes import python, script
from support.toy import write


@pytest.fixture(scope="module")
def sources(pytestconfig, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    subprocess.run(["uv", "build", "--quiet", "--out-dir", dist, pytestconfig.rootpath], check=True)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{pytestconfig.rootpath.as_uri()}"}


def install(source):
    command = [
        "uv",
        "pip",
        "install",
        "--python",
        sys.executable,
        "--no-deps",
        "--reinstall",
        "--no-cache",
        source,
    ]
    subprocess.run(command, check=True)


def test_the_wheel_has_one_top_level_name_and_no_start_up_hook(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"compat"}
    assert {"compat/py.typed", "compat/patches/compiler/min_cut.py", "compat/_check/index.json.xz"} <= set(
        names
    )
    assert [name for name in names if "simulated" in name or name.endswith((".c", ".h", ".so"))] == []


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_main_job_runs_in_a_repo_with_its_own_patches_folder(sources, kind, tmp_path, pytestconfig):
    install(sources[kind])
    shutil.copytree(pytestconfig.rootpath / "examples", tmp_path, dirs_exist_ok=True)
    write(tmp_path / "patches/__init__.py", "raise SystemExit('imported the wrong patches')")
    assert script("import compat; print(compat.__file__)", tmp_path).stdout.startswith(sys.prefix)
    output = python("train.py", "--layers=2", "--steps=2", cwd=tmp_path).stdout
    patched, stock = map(int, re.search(r"(\d+) MiB patched, (\d+) MiB stock", output).groups())
    assert patched < stock
    losses = re.findall(r"loss (\S+)", output)
    assert losses[:2] == losses[2:]


def test_a_downstream_mypy_sees_our_types(sources, tmp_path):
    install(sources["wheel"])
    write(tmp_path / "user.py", "import compat\n\nwrong: int = compat.apply_all()['min_cut'].reason\n")
    report = python("-m", "mypy", "--strict", "user.py", cwd=tmp_path, code=1).stdout
    assert 'expression has type "str", variable has type "int"' in report
    assert "Found 1 error" in report
