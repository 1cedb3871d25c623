import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_common

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches("<2.12"), reason="torch has its own")


def test_getter_needs_no_detection_and_leaves_on_revert():
    with compat.applied("compiled_autograd", strict=True):
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            assert _fsdp_common.compiled_autograd_enabled()
        assert not _fsdp_common.compiled_autograd_enabled()
    assert not hasattr(_fsdp_common, "compiled_autograd_enabled")


def test_detector_refuses_to_be_compiled():
    compat.apply("compiled_autograd", strict=True)

    @torch.compile(backend="eager", fullgraph=True)
    def detect(x):
        _fsdp_common.detect_compiled_autograd()
        return x + 1

    with pytest.raises(Exception, match="is for eager code"):
        detect(torch.ones(1))
