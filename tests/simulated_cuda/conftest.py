"""These tests assert structure and memory, never values: the device computes nothing."""

import pytest

from simulated_cuda.device import is_simulated


@pytest.fixture(scope="session", autouse=True)
def simulated_device():
    if not is_simulated():
        pytest.fail(
            "run `nox -s simulated-cuda`, or pytest through tests/simulated_cuda/run.py", pytrace=False
        )
