import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config

import compat


@pytest.mark.skipif(compat.torch_matches(">=2.13"), reason="torch has the dtype in its key")
def test_the_cache_still_hits_for_the_same_dtype(device):
    compat.apply("autocast_disk_cache", strict=True)
    counters.clear()
    with functorch_config.patch(enable_autograd_cache=True), inductor_config.patch({"cpp.vec_isa_ok": False}):
        for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
            torch.compiler.reset()
            with torch.autocast(device.type, dtype):
                assert torch.compile(lambda x: x @ x)(torch.ones(0, 0, device=device)).dtype == dtype
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
