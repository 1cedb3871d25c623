import pytest

pytest.importorskip("transformers", minversion="5.17")


def pytest_itemcollected(item):
    item.add_marker("integration")
