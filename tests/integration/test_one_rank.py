"""FSDP2 and ZeRO-3 in a group of one, which is all that NCCL allows on a single GPU."""

import copy
import importlib.util

import llama
import pytest
import torch
from support.compiling import relative_error
from support.ranks import rank_device, run_ranks
from support.zero3 import Stack, check_against_eager, features, make_engine, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import compat
from compat.long_context import plans
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu

pytestmark = pytest.mark.cuda_critical


def backend():
    """Other tests cover Inductor's C++, which is slow to build."""
    return "inductor" if rank_device().type == "cuda" else "aot_eager"


def shard_and_compile_each_block():
    let_fsdp_run_on_cpu()
    compat.apply_all(strict=True)
    size = llama.Config(layers=2, hidden=64, feed_forward=256, heads=2, kv_heads=2, vocabulary=64)
    whole = llama.Llama(size).to(rank_device())
    whole.embedding.requires_grad_(False)
    sharded, mesh = copy.deepcopy(whole), init_device_mesh(rank_device().type, (1,))
    for block in sharded.blocks:
        block.compile(backend=backend())
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    fully_shard(sharded, mesh=mesh)
    ids = torch.randint(size.vocabulary, (1, size.sequence), device=rank_device())
    results = []
    for model in (sharded, whole):
        (loss := model(ids, ids)).backward()
        gradients = [param.grad for param in model.parameters() if param.requires_grad]
        results.append([loss.detach(), *(g.full_tensor() if model is sharded else g for g in gradients)])
    return relative_error(*results), [plan.extra_flops for plan in plans()]


def test_fsdp2_with_compiled_blocks_has_eagers_gradients():
    ((error, extra_flops),) = run_ranks(shard_and_compile_each_block, world=1)
    assert any(extra_flops)
    assert error < 1e-3


OFFLOAD = {name: {"device": "cpu", "pin_memory": True} for name in ("offload_param", "offload_optimizer")}
# Name -> the engine's options and the tolerance.
ENGINES = {
    "fp32": ({}, 1e-5),
    "bf16": ({"bf16": {"enabled": True}}, 2e-2),
    # The scaled gradients reach 7, where fp16's last bit is 0.004.
    "fp16": ({"fp16": {"enabled": True, "initial_scale_power": 8}}, 2e-2),
    "offload": ({"zero": OFFLOAD, "gradient_accumulation_steps": 2}, 1e-5),
}


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="ZeRO-3 needs deepspeed")
@on_ranks(*((name,) for name in ENGINES), world=1)
def test_zero3_trains_as_eager_zero3_does(name):
    options, tolerance = ENGINES[name]
    if name == "fp16" and rank_device().type == "cpu":
        pytest.skip("DeepSpeed refuses fp16 on most CPUs")

    def loss_of(engine, step):
        return engine(features(step).to(next(engine.parameters()).dtype)).float().square().mean()

    check_against_eager(
        lambda: make_engine(Stack(depth=4), **options), loss_of, tolerance=tolerance, backend=backend()
    )
