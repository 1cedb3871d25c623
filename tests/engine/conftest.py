import importlib
import itertools
import sys

import pytest
from support.toy import SOURCE

import compat
from compat._engine import registry

_serial = itertools.count()


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "patches", {})
    monkeypatch.setattr(registry, "_warned", set())
    yield
    compat.revert_all()


@pytest.fixture
def toy_name(tmp_path, monkeypatch, empty_registry):
    """A module that can be imported, and has not been."""
    name = f"toy{next(_serial)}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


@pytest.fixture
def toy(toy_name):
    return importlib.import_module(toy_name)
