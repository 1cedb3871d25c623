"""`Patch.on_apply` and `Patch.on_revert`."""

import dataclasses
import importlib
import sys

import pytest
import torch
from support.toy import add_patch, plus_one, write

import compat
from compat import Wrap


@dataclasses.dataclass(frozen=True)
class Amount:
    amount: int = 1


def plus_amount(options, original, x):
    return original(x) + options.amount


def refuse():
    raise KeyError("no room")


@pytest.fixture
def calls(toy_name):
    """Registers the patch `p`. Lists each call: which, its options, and what the edited function gives."""
    calls = []

    def recorder(event):
        return lambda options: calls.append((event, options.amount, sys.modules[toy_name].scaled(0)))

    edit = Wrap(f"{toy_name}:scaled", plus_amount)
    add_patch("p", edit, options=Amount, on_apply=recorder("apply"), on_revert=recorder("revert"))
    return calls


def test_each_runs_once_after_its_change_with_the_options(calls, toy):
    compat.apply("p", amount=2)
    compat.apply("p", amount=2)
    compat.apply_all()
    compat.apply("p", amount=5)
    compat.revert("p")
    compat.revert_all()
    assert calls == [("apply", 2, 2), ("revert", 2, 0), ("apply", 5, 5), ("revert", 5, 0)]


def test_neither_runs_while_the_patch_is_pending(calls, toy_name):
    compat.apply_all()
    compat.revert_all()
    compat.apply_all()
    assert calls == []
    importlib.import_module(toy_name)
    assert calls == [("apply", 1, 1)]


def test_neither_runs_if_an_edit_fails(toy):
    calls = []
    hooks = {"on_apply": lambda: calls.append("apply"), "on_revert": lambda: calls.append("revert")}
    add_patch("p", Wrap(f"{toy.__name__}:gone", plus_one), **hooks)
    assert compat.apply("p").state == "failed"
    compat.revert("p")
    assert calls == []


def test_an_error_in_on_apply_fails_the_patch_and_not_the_import(toy_name):
    reverts = []
    add_patch("p", Wrap(f"{toy_name}:scaled", plus_one), on_apply=refuse, on_revert=lambda: reverts.append(1))
    compat.apply_all()
    assert importlib.import_module(toy_name).scaled(1) == 3
    with pytest.raises(compat.PatchError, match=r"on_apply raised KeyError\('no room'\)"):
        compat.apply_all(strict=True)
    compat.revert_all()
    assert reverts == []


def test_an_error_in_on_revert_is_logged_and_stops_no_revert(toy, caplog):
    add_patch("p", Wrap(f"{toy.__name__}:scaled", plus_one))
    add_patch("q", Wrap(f"{toy.__name__}:double", plus_one), on_revert=refuse, changes_compiled_code=True)
    compat.apply_all(strict=True)
    compat.revert_all()
    assert (toy.scaled(1), toy.double(1), torch.compiler.config.cache_key_tag) == (3, 2, "")
    assert caplog.messages == ["compat: q was reverted, but its on_revert raised KeyError('no room')"]


@pytest.mark.parametrize("field", ["on_apply", "on_revert"])
def test_the_cache_key_follows_their_source(field, toy, tmp_path):
    digests = set()
    for name in ("p", "q"):
        module = f"{toy.__name__}_{name}"
        write(tmp_path / f"{module}.py", f"def run(): return {name!r}")
        importlib.invalidate_caches()
        hook = {field: importlib.import_module(module).run}
        add_patch(name, Wrap(f"{toy.__name__}:scaled", plus_one), changes_compiled_code=True, **hook)
        with compat.applied(name):
            digests.add(torch.compiler.config.cache_key_tag.partition("(")[2])
    assert len(digests) == 2


@pytest.mark.parametrize("field", ["on_apply", "on_revert"])
def test_they_must_be_callable(field, empty_registry):
    with pytest.raises(TypeError, match=f"the {field} of p must be a function"):
        add_patch("p", Wrap("a:b", plus_one), **{field: "clear"})
