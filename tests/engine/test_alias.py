"""`Alias`, on a small package of the test's own."""

import importlib
import sys

import pytest

from compat._engine.declaration import Alias
from compat._engine.edits import make_edits, undo_edits

FILES = {
    "__init__.py": "",
    "home.py": "thing = object()",
    "plain.py": "own = 1",
    "lazy.py": "import math\ndef __getattr__(name): return getattr(math, name)",
}


@pytest.fixture
def alias(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    for name, text in FILES.items():
        (tmp_path / "shop" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    made = []

    def make(target, home):
        made.extend(make_edits([Alias(target, home)], None))
        return lambda: undo_edits(made)

    yield make
    undo_edits(made)
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


def test_nothing_is_imported_before_the_name_is_used(alias):
    alias("shop.plain:thing", "shop.home:thing")
    assert "shop" not in sys.modules
    import shop.plain

    assert "shop.home" not in sys.modules
    assert shop.plain.thing is sys.modules["shop.home"].thing


def test_other_names_behave_as_before(alias):
    import shop.lazy
    import shop.plain

    with pytest.raises(AttributeError) as stock:
        _ = shop.plain.thnig
    alias("shop.plain:thing", "shop.home:thing")
    alias("shop.plain:own", "shop.home:thing")
    alias("shop.lazy:thing", "shop.home:thing")
    with pytest.raises(AttributeError) as patched:
        _ = shop.plain.thnig
    assert str(patched.value) == str(stock.value)
    assert (shop.plain.own, shop.lazy.floor(2.5)) == (1, 2)
    with pytest.raises(ModuleNotFoundError, match=r"shop\.absent"):
        importlib.import_module("shop.absent")


def test_a_module_is_itself_under_a_path_whose_packages_are_missing(alias):
    alias("shop.new.deep.home", "shop.home")
    import shop.home
    import shop.new.deep.home

    assert shop.new.deep.home is shop.home
    assert shop.home.__spec__.name == "shop.home"


def test_a_module_is_an_attribute_without_an_import(alias):
    alias("shop.old", "shop.home")
    import shop

    assert shop.old is sys.modules["shop.home"]


def test_a_module_that_exists_wins(alias):
    alias("shop.plain", "shop.home")
    assert importlib.import_module("shop.plain").own == 1


def test_a_home_that_is_gone_reads_as_a_missing_name(alias):
    alias("shop.plain:thing", "shop.gone:thing")
    import shop.plain

    assert not hasattr(shop.plain, "thing")
    with pytest.raises(AttributeError, match=r"shop\.gone"):
        _ = shop.plain.thing


def test_undo_leaves_nothing(alias):
    import shop.home
    import shop.lazy
    import shop.plain

    modules = [shop, shop.lazy, shop.plain]
    before = [dict(vars(module)) for module in modules]
    for target in ["shop.plain:thing", "shop.lazy:thing", "shop.gone.deep:thing"]:
        alias(target, "shop.home:thing")
    undo = alias("shop.old", "shop.home")
    from shop.gone.deep import thing

    assert thing is shop.plain.thing is shop.lazy.thing is shop.old.thing
    undo()
    assert [vars(module) for module in modules] == before
    for name in ["shop.old", "shop.gone", "shop.gone.deep"]:
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name)


def test_a_name_cannot_stand_for_a_module():
    with pytest.raises(ValueError, match="two names or two modules"):
        Alias("shop.plain:thing", "shop.home")
