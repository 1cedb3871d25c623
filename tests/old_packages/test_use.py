"""Packages from the time of torch 2.6 work on this torch. `nox -s old-packages` runs these."""

import subprocess
import sys

import brief_uses
import pytest
from support.processes import python


@pytest.mark.parametrize("package", brief_uses.USES)
def test_it_works_with_the_patches(package, tmp_path):
    python(brief_uses.__file__, package, "--patched", cwd=tmp_path)


def test_many_fail_without_them(tmp_path):
    failed = set()
    for package in brief_uses.USES:
        command = [sys.executable, brief_uses.__file__, package]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        print(f"stock {package}: {done.stderr.splitlines()[-1] if done.returncode else 'works'}")
        if done.returncode:
            failed.add(package)
    assert failed >= {"monai", "torch_geometric"}
    assert len(failed) >= 4
