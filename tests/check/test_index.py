"""The index is whole, small, and true of the installed torch."""

import importlib
import inspect

import pytest
import torch
from support.processes import script

from compat._check import entries, extract, signatures
from compat._check.index import FILE, Index
from compat._check.resolve import Member, Missing, Torch
from compat._check.uses import Reference
from compat._engine import versions

MODULES = ["torch", "torch.backends", "torch.jit", "torch.nn.functional", "torch.optim", "torch.utils.data"]


def test_it_holds_each_tested_release_in_under_three_megabytes(index):
    assert sorted(index.releases) == sorted(versions.TESTED_RELEASES), "run nox -s index for the new release"
    assert FILE.stat().st_size < 3e6


@pytest.mark.parametrize("name", MODULES)
def test_it_agrees_with_the_installed_torch(index, name):
    release = str(versions.release_of(torch.__version__))
    if release not in index.releases:
        pytest.skip("the index was not read from this release")
    indexed, module = Torch(index, release), importlib.import_module(name)
    public = [member for member in {*index.namespaces[name], *dir(module)} if member[0] not in "_<"]
    assert public
    for member in public:
        found = indexed.resolve(Reference(name, (member,)))
        if isinstance(found, Missing):
            assert not hasattr(module, member), member
        elif isinstance(found, Member) and found.kind in (entries.FUNCTION, entries.CLASS, entries.OPERATOR):
            value = getattr(module, member)
            if found.parameters not in (entries.UNKNOWN, entries.REMOVED) and not hasattr(
                value, "__wrapped__"
            ):
                names = [word.strip("*=") for word in signatures.split(found.parameters) if word != "*"]
                assert names == list(inspect.signature(value).parameters), member


def test_a_release_extends_it_and_replaces_its_own_minor():
    index = Index()
    index.add("2.6.0", {"torch": {"kept": "", "old": ""}})
    index.add("2.7.0", {"torch": {"kept": "", "brief": ""}})
    index.add("2.7.1", {"torch": {"kept": "", "new": ""}})
    assert index == Index(["2.6.0", "2.7.1"], {"torch": {"kept": {"": 3}, "old": {"": 1}, "new": {"": 2}}})


@pytest.mark.integration
def test_importing_and_applying_never_load_it(tmp_path):
    source = "import sys, compat.__main__\ncompat.apply_all()\nprint(*sys.modules)"
    assert "compat._check" not in script(source, tmp_path).stdout


def test_parameters_are_written_as_the_checker_reads_them():
    def keyword_only(self, a, b=1, *, c, d=2): ...

    def starred(a, *rest, b, **others): ...

    assert extract._parameters(keyword_only, skip_first=True) == "a,b=,*,c,d="
    assert extract._parameters(starred, skip_first=False) == "a,*rest,b,**others"
