import pytest
import torch
from torch._dynamo.testing import CompileCounter

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.7"), reason="torch has the guard")


def test_one_graph_for_each_dtype(device):
    compat.apply("autocast_dtype_guard", strict=True)
    counter = CompileCounter()
    square = torch.compile(lambda x: x @ x, backend=counter)
    for dtype in [torch.bfloat16, torch.float16] * 2:
        with torch.autocast(device.type, dtype):
            assert square(torch.ones(2, 2, device=device)).dtype == dtype
    assert counter.frame_count == 2


def test_a_graph_break_inside_autocast_does_not_recompile_each_call(device):
    compat.apply("autocast_dtype_guard", strict=True)
    counter = CompileCounter()

    @torch.compile(backend=counter)
    def broken_in_two(x):
        with torch.autocast(device.type, torch.float16):
            y = x @ x
            torch._dynamo.graph_break()
            return y @ x

    for _ in range(3):
        assert broken_in_two(torch.ones(2, 2, device=device)).dtype == torch.float16
    assert counter.frame_count == 2
