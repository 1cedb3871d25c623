"""The simulated device shows what the other tests here rely on."""

import pytest
import torch
import torch.nn.functional as F
from support.processes import script
from torch._inductor.utils import run_and_get_code

from simulated_cuda.device import counting

GIB = 2**30


def test_the_allocator_sees_a_peak_far_above_the_machines_memory():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.ones(100 * GIB, dtype=torch.uint8, device="cuda").neg()
    assert torch.cuda.max_memory_allocated() - before == 200 * GIB
    assert torch.cuda.memory_allocated() == before
    torch.cuda.empty_cache()


def test_launches_and_syncs_are_counted_by_kind():
    x = torch.empty(64, 64, device="cuda", dtype=torch.bfloat16)
    with counting() as counts:
        (x @ x).sin().cos().cpu()
    assert (counts.matmuls, counts.aten_kernels, counts.copies, counts.host_syncs) == (1, 2, 1, 1)
    assert counts.launches == 4


def test_inductor_generates_and_launches_triton_kernels():
    compiled, x = torch.compile(lambda x: x.sin().cos()), torch.empty(4096, device="cuda")
    _, (code,) = run_and_get_code(compiled, x)
    assert "@triton.jit" in code
    with counting() as counts:
        compiled(x)
    assert (counts.triton_kernels, counts.launches) == (1, 1)


def test_attention_picks_its_kernel_as_on_a_gpu():
    q = torch.empty(1, 4, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    mask = torch.empty(256, 256, device="cuda", dtype=torch.bool)
    assert "Flash" in F.scaled_dot_product_attention(q, q, q, is_causal=True).grad_fn.name()
    assert "Efficient" in F.scaled_dot_product_attention(q, q, q, mask).grad_fn.name()


def test_a_graph_replays_as_one_launch_and_its_capture_refuses_a_sync():
    graph, x = torch.cuda.CUDAGraph(), torch.empty(8, device="cuda")
    with torch.cuda.graph(graph):
        x.sin().cos()
        with pytest.raises(RuntimeError, match="during a graph capture"):
            torch.cuda.synchronize()
    with counting() as counts:
        graph.replay()
    assert (counts.graph_launches, counts.launches) == (1, 0)


def test_a_process_that_outgrows_its_ram_is_stopped(tmp_path):
    text = "import time, torch; torch.cuda.init(); held = torch.ones(2**28); time.sleep(60)"
    stopped = script(text, tmp_path, code=137, SIMULATED_CUDA_RAM_MIB="1000")
    assert "stopped above 1000 MiB" in stopped.stderr
