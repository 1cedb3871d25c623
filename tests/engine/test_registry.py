import dataclasses
import importlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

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


@pytest.fixture
def patch(toy_name):
    return add_patch("p", Wrap(f"{toy_name}:scaled", plus_amount), options=Amount)


def state(name="p"):
    return compat.status()[name].state


def test_waits_for_the_import(patch, toy_name):
    assert state() == "available"
    assert compat.apply_all()["p"].state == "pending"
    assert toy_name not in sys.modules
    assert importlib.import_module(toy_name).scaled(1) == 4
    assert state() == "applied"


def test_a_patch_reverted_while_pending_stays_off(patch, toy_name):
    compat.apply_all()
    compat.revert_all()
    assert importlib.import_module(toy_name).scaled(1) == 3


def test_edits_in_two_modules_wait_for_both(toy, tmp_path):
    other = f"{toy.__name__}_other"
    write(tmp_path / f"{other}.py", "def one(): return 1")
    importlib.invalidate_caches()
    add_patch("p", Wrap(f"{toy.__name__}:scaled", plus_one), Wrap(f"{other}:one", plus_one))
    compat.apply_all()
    assert (state(), toy.scaled(1)) == ("pending", 3)
    assert (importlib.import_module(other).one(), toy.scaled(1)) == (2, 4)


def test_strict_imports_at_once(patch):
    assert compat.apply_all(strict=True)["p"].state == "applied"


def test_strict_names_a_missing_module(empty_registry):
    add_patch("p", Wrap("no_such_module:f", plus_one))
    with pytest.raises(compat.PatchError, match="no_such_module: expected a module that imports"):
        compat.apply_all(strict=True)
    assert state() == "failed"


@pytest.mark.filterwarnings("error")
def test_a_failure_does_not_surface_in_the_import(toy_name):
    add_patch("p", Wrap(f"{toy_name}:gone", plus_one))
    compat.apply_all()
    assert importlib.import_module(toy_name).scaled(1) == 3
    assert state() == "failed"


def test_threads_apply_once_while_another_imports(patch, toy_name):
    start = threading.Barrier(8)

    def work(index):
        start.wait()
        return importlib.import_module(toy_name) if index == 0 else compat.apply_all()

    with ThreadPoolExecutor(8) as pool:
        toy, *_ = pool.map(work, range(8))
    assert toy.scaled(1) == 4


def test_options_are_replaced_by_apply_and_kept_by_apply_all(patch, toy):
    compat.apply("p", amount=5)
    compat.apply_all()
    compat.apply_all(skip=["p"])
    assert (toy.scaled(0), compat.status()["p"].options) == (5, {"amount": 5})
    compat.apply("p")
    assert toy.scaled(0) == 1


def test_applied_restores_what_was_there(patch, toy):
    compat.apply_all(skip="p")
    with compat.applied("p", amount=2):
        with pytest.raises(KeyError), compat.applied("p", amount=3):
            assert toy.scaled(0) == 3
            raise KeyError
        assert toy.scaled(0) == 2
    assert (toy.scaled(0), state()) == (0, "disabled")


@pytest.mark.parametrize("value", ["p", " Q , P ", "ALL"])
def test_environment_disables(patch, toy, value, monkeypatch):
    add_patch("q", Wrap(f"{toy.__name__}:double", plus_one))
    monkeypatch.setenv("TORCH_COMPAT_DISABLE", value)
    compat.apply_all(strict=True)
    assert (compat.apply("p").state, toy.scaled(1)) == ("disabled", 3)
    assert state("q") == ("applied" if value == "p" else "disabled")


def test_unknown_name_in_the_environment_lists_the_valid_ones(patch, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_COMPAT_DISABLE", "typo")
    compat.apply_all()
    assert caplog.messages == ["compat: TORCH_COMPAT_DISABLE names no patch typo; valid: all, p"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.apply("typo"), "no patch 'typo'; the patches: p"),
        (lambda: compat.revert("typo"), "the patches: p"),
        (lambda: compat.apply_all(skip=["p", "typo"]), "the patches: p"),
        (lambda: compat.apply("p", typo=1), "no option typo; its options: amount"),
        (lambda: add_patch("p", Wrap("a:b", plus_one)), "already registered"),
        (lambda: add_patch("Bad Name", Wrap("a:b", plus_one)), "lower_snake_case"),
        (lambda: add_patch("q", Wrap("a:b", plus_one), range="2.9"), "not a version range"),
        (lambda: add_patch("q"), "needs edits"),
        (lambda: Wrap("a.b", plus_one), "not of the form"),
    ],
)
def test_bad_input_changes_nothing(patch, call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert {name: entry.state for name, entry in compat.status().items()} == {"p": "available"}


@pytest.mark.parametrize(
    "version", ["2.10.0", "2.10.0a0+b558c98.nv25.11", "2.10.0.dev20260101+cu128", "2.10.0rc2", "2.10.0+cpu"]
)
def test_builds_count_as_their_release(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert [compat.torch_matches(r) for r in (">=2.10", "<2.10", "==2.10.*")] == [True, False, True]


def test_newer_torch_is_patched_and_called_untested(patch, toy, monkeypatch):
    add_patch("old", Wrap(f"{toy.__name__}:double", plus_one), range="<2.12")
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    report = compat.apply_all()
    assert (report["p"].state, report["old"].state) == ("applied", "skipped")
    assert "torch 3.1.0 is untested" in str(report)


def test_older_torch_is_refused(patch, toy, monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    assert compat.apply_all()["p"].state == "skipped"
    assert "torch 2.5.1 is not supported" in caplog.text
    with pytest.raises(compat.PatchError, match=r"oldest supported release is 2\.6"):
        compat.apply_all(strict=True)


def test_functions_compiled_earlier_are_pointed_out(toy, caplog):
    add_patch("p", Wrap(f"{toy.__name__}:double", plus_one), changes_compiled_code=True)
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(torch.ones(1))
    compat.apply_all()
    compat.apply_all()
    assert ["torch.compiler.reset()" in message for message in caplog.messages] == [True]
    compat.revert_all()
    torch.compiler.reset()
    compat.apply_all()
    assert len(caplog.messages) == 1
