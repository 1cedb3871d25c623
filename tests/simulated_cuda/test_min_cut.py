"""`min_cut` with CUDA's kernels and allocator."""

import dataclasses

import pytest
import torch
from llama import Config, Llama
from support import workloads

import compat
from compat.long_context import plans
from simulated_cuda.device import counting


@pytest.mark.parametrize("workload", workloads.quick_and_slow(workloads.padded, workloads.each_block))
def test_peak_against_stock(workload, device):
    workloads.check_no_harm(workload, device)


@pytest.mark.parametrize(
    "workload", [workloads.padded, pytest.param(workloads.written_out_attention, marks=pytest.mark.slow)]
)
def test_chunks_never_write_a_mask_out_for_each_head(workload, device):
    scale = dataclasses.replace(workloads.Scale.on(device), layers=1)
    compat.apply("min_cut", chunk_tokens=1024)
    peak, (plan,) = workloads.measure(workload, scale)
    assert plan.chunk_tokens == 1024
    assert plan.predicted_peak == pytest.approx(peak, rel=0.15)
    if workload is workloads.padded:
        assert peak < scale.heads * scale.tokens**2 * scale.dtype.itemsize
        assert {"a dense mask", "returned logits"} <= plan.at_peak.keys()


def test_chunks_run_inside_cuda_graphs(device):
    compat.apply("min_cut", min_sequence=256, chunk_tokens=128)
    model = Llama(Config(layers=1, sequence=256)).to(device, torch.bfloat16)
    ids = torch.zeros(1, 256, dtype=torch.long, device=device)
    with torch._inductor.config.patch({"triton.cudagraphs": True}):  # as TORCHINDUCTOR_CUDAGRAPHS=1 does
        compiled = torch.compile(model)
        for _ in range(4):
            with counting() as step:
                compiled(ids, ids).backward()
            model.zero_grad()
    assert plans()[-1].chunk_tokens == 128
    assert (step.graph_launches, step.matmuls) == (2, 0)
