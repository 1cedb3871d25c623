"""`min_cut` with CUDA's kernels and allocator."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from llama import Config, Llama
from support import workloads
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import compat
from simulated_cuda.device import join_fake_group


@pytest.mark.parametrize("workload", workloads.quick_and_slow(workloads.padded))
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


def sharded_blocks(scale):
    """As torchtitan does it, at Llama-3-8B's widths."""
    config = Config(layers=32, hidden=4096, feed_forward=14336, heads=32, kv_heads=8, sequence=32768)
    model, mesh = Llama(config).to(scale.dtype), init_device_mesh("cuda", (8,))
    model.embedding.requires_grad_(False)  # the simulated device cannot run its eager backward
    model.embedding.register_forward_hook(lambda module, args, stream: stream.requires_grad_())
    for block in model.blocks:
        block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    ids = torch.zeros(1, config.sequence, dtype=torch.long)
    return model, lambda: model(ids, ids)


def test_fsdp2_with_each_block_compiled_alone_keeps_the_saving(device):
    join_fake_group(0, 8)
    try:
        stock, _ = workloads.measure(sharded_blocks, workloads.Scale.on(device))
        compat.apply_all()
        patched, _ = workloads.measure(sharded_blocks, workloads.Scale.on(device))
    finally:
        dist.destroy_process_group()
    print(f"{stock / 2**30:.1f} GiB stock, {patched / 2**30:.1f} patched (simulated)")
    assert patched < stock / 4
