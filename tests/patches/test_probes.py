"""Each patch's range is exact on this torch."""

import os

import pytest
import torch

from compat._engine import probes, registry, versions

pytestmark = pytest.mark.cuda_critical


def examine(names):
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TORCHINDUCTOR_VEC_ISA_OK") == "0":  # scalar C++ would hide a fault in vector code
            patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
        return dict(zip(names, probes.examine([registry.lookup(name) for name in names]), strict=True))


@pytest.fixture(scope="module")
def findings(request):
    items = [item for item in request.session.items if item.module is request.module]
    return examine([item.callspec.params["name"] for item in items])


@pytest.fixture
def finding(name, request):
    if name.startswith("onnx_op"):  # the nox sessions install it, but a host for `gpu_check.py` need not
        pytest.importorskip("onnxscript")
    if torch.cuda.is_available():  # probes share no imports there, so xdist may as well spread them
        return examine([name])[name]
    return request.getfixturevalue("findings")[name]


@pytest.mark.parametrize("name", list(registry.patches))
def test_probe_fails_stock_in_range_and_passes_otherwise(finding):
    explanation = f"{finding}\n{(finding.patched or finding.stock).traceback}"
    if registry.is_in_range(finding.patch, versions.installed_torch()):
        assert finding.verdict == ("holds" if finding.patch.edits else "unpatched"), explanation
    elif finding.verdict == "cannot run":
        pytest.skip(finding.stock.detail)
    else:
        assert finding.verdict == "out of range", explanation
