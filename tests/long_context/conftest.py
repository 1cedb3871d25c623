import pytest

from compat.long_context import planner


@pytest.fixture
def any_plan_gains(monkeypatch):
    """For graphs that are too small to gain, and are there to show what a plan saves."""
    monkeypatch.setattr(planner, "why_no_gain", lambda *footprints: "")
