"""Run a module's scenarios on ranks that they share, with every patch on, and report each as a test."""

import traceback

import pytest
import torch

import compat
from compat._engine import outcomes
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu
from support.ranks import run_ranks


def outcome(patch):
    return compat.status()[patch].mattered


def _run(scenarios):
    let_fsdp_run_on_cpu()
    failures = {}
    for scenario in scenarios:
        compat.apply_all()
        outcomes.forget()
        torch.manual_seed(0)
        try:
            scenario()
        except Exception:
            failures[scenario.__name__] = traceback.format_exc()
    return failures


def as_tests(scenarios, world=2):
    """Returns the fixture `failures` and a test, for the module to bind."""

    @pytest.fixture(scope="module")
    def failures():
        return run_ranks(_run, scenarios, world=world, timeout=180)

    @pytest.mark.parametrize("name", [scenario.__name__ for scenario in scenarios])
    def test_scenario(name, failures):
        for rank in failures:
            assert name not in rank, rank[name]

    return failures, test_scenario
