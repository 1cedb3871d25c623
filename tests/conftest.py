import importlib.metadata
import importlib.util
import logging
import os
import site
import sys
import tempfile
from pathlib import Path

# Set before torch reads them. A cache that outlived the run would serve graphs made by older code.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _compile_cache = tempfile.TemporaryDirectory(prefix="compat-tests-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ.pop("TORCH_COMPAT_DISABLE", None)

# Where the package is not installed, the tests and the processes that they start use the checkout.
if not any(importlib.metadata.distributions(name="torch-compat-shim", path=site.getsitepackages())):
    _checkout = Path(__file__).parents[1]
    sys.path.append(str(_checkout))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_checkout)]))

import pytest
import torch
from hypothesis import HealthCheck, settings
from simulated_cuda import device as simulated_device
from support import ranks

import compat
from compat._engine import registry

simulated_device.configure()

if not torch.cuda.is_available():
    os.environ["DS_ACCELERATOR"] = "cpu"

# pytest adds handlers to loggers that do not propagate, and with one here torch dumps every graph.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail without CUDA; never fall back to gloo")
    parser.addoption("--expect-torch", metavar="RELEASE", help="fail unless this torch is installed")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    if not importlib.util.find_spec("wrapt"):
        raise pytest.UsageError("compat needs wrapt. Without a network, put its unzipped wheel on PYTHONPATH")
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but torch finds no CUDA device")
    ranks.skip_instead_of_gloo = config.getoption("--require-gpu")
    if (release := config.getoption("--expect-torch")) and not compat.torch_matches(f"=={release}"):
        raise pytest.UsageError(f"expected torch {release}, found {torch.__version__}")


def shares_a_launch(item):
    """Under --dist=loadgroup such tests stay on one worker, which then starts their processes once."""
    fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
    return hasattr(item.function, "on_ranks") or any(fixture.scope == "module" for fixture in fixtures)


def pytest_itemcollected(item):
    if item.path.parent.name == "integration":
        item.add_marker("integration")
    if "device" in item.fixturenames:
        item.add_marker("cuda_critical")
    if shares_a_launch(item):
        item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def any_plan_gains(monkeypatch):
    """For graphs that are too small to gain from `min_cut`, and are there to test what its plan does."""
    monkeypatch.setattr("compat.long_context._planner.why_no_gain", lambda *footprints: "")


@pytest.fixture
def caplog(caplog):
    """Our records alone: torch logs some of its own at a process's first compile."""
    ours = logging.Filter("compat")
    caplog.handler.addFilter(ours)
    yield caplog
    caplog.handler.removeFilter(ours)


OWN_PATCHES = set(registry.patches)


@pytest.fixture(autouse=True)
def stock_torch():
    torch.manual_seed(0)
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    compat.revert_all()
    # `compat.huggingface.compile` registers these.
    for name in [
        name for name in registry.patches if name.startswith("huggingface_") and name not in OWN_PATCHES
    ]:
        registry.patches.pop(name, None)
