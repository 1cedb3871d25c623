"""Chunks with CUDA's kernels and allocator."""

import pytest
import torch
import torch.nn.functional as F
from llama import Config, Llama
from peak import peak_bytes
from support import against_checkpointing, workloads
from support.compiling import Partitioned
from torch import nn

import compat
from compat._graph import ops, read
from compat.long_context import plans
from simulated_cuda.device import counting

LLAMA_3_8B = {"intermediate_size": 14336, "num_key_value_heads": 8}


@pytest.mark.parametrize("layers", [1, pytest.param(32, marks=pytest.mark.slow)])
def test_launches_of_llama_3_8b(layers, device):
    scale = workloads.Scale(device, torch.bfloat16, 32768, 4096, heads=32, vocabulary=128256, layers=layers)
    with device:
        model = workloads.hugging_face(scale, "llama", attention=workloads.causal_only(), **LLAMA_3_8B)
        ids = torch.zeros(1, scale.tokens, dtype=torch.long)
    compat.apply("min_cut", chunk_tokens=4096)
    loss = torch.compile(lambda: model(input_ids=ids, labels=ids).loss, fullgraph=True)
    loss().backward()
    model.zero_grad()
    with counting() as step:
        loss().backward()
    print(f"{layers} layers: {step.launches} launches (simulated)")
    assert step.launches <= 320 + 490 * layers  # 16,000 for the whole model
    assert (step.host_syncs, step.event_waits) == (0, 0)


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


@pytest.mark.parametrize("tokens", [pytest.param(16384, marks=pytest.mark.slow), 16385])
def test_a_head_that_inductor_pads_is_chunked(tokens, device):
    vocabulary = 50257
    with device:
        head = nn.Linear(256, vocabulary, bias=False, dtype=torch.bfloat16)
        x = torch.randn(1, tokens, 256, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.zeros(tokens, dtype=torch.long)
    compat.apply("min_cut", chunk_tokens=1024)
    with torch._inductor.config.patch(force_shape_pad=True):  # its own choice would need true timings
        loss = torch.compile(lambda: F.cross_entropy(head(x.sin()).float().flatten(0, 1), labels))
        loss().backward()
    assert peak_bytes(lambda: loss().backward(), device) < tokens * vocabulary * 2 / 2


def to_float8(x, dim):
    scale = x.abs().amax(dim, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def float8_product(left, right, per_row):
    left, left_scale = to_float8(left.contiguous(), 1 if per_row else (0, 1))
    right, right_scale = to_float8(right.t().contiguous(), 1 if per_row else (0, 1))
    return torch._scaled_mm(left, right.t(), left_scale, right_scale.t(), out_dtype=torch.bfloat16)


class Float8Linear(torch.autograd.Function):
    """With scales found at each call."""

    @staticmethod
    def forward(ctx, x, weight, per_row):
        ctx.save_for_backward(x, weight)
        ctx.per_row = per_row
        return float8_product(x, weight.t(), per_row)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return (
            float8_product(gradient, weight, ctx.per_row),
            float8_product(gradient.t(), x, ctx.per_row),
            None,
        )


@pytest.mark.parametrize("per_row", [False, True], ids=["per_tensor", "per_row"])
def test_float8_layers_and_the_head_after_them_are_chunked(per_row, device):
    vocabulary = 4096
    with device:
        up, down, head = (
            torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
            for shape in [(512, 128), (128, 512), (vocabulary, 128)]
        )
        x, labels = torch.randn(1, 4096, 128, dtype=torch.bfloat16), torch.zeros(4096, dtype=torch.long)

    def loss(x):
        wide = F.silu(Float8Linear.apply(x.flatten(0, 1), up, per_row))
        return F.cross_entropy((Float8Linear.apply(wide, down, per_row) @ head.t()).float(), labels)

    compat.apply("min_cut", chunk_tokens=512)
    compiled = Partitioned(loss)
    compiled(x).backward()
    assert not compiled.whole_values(vocabulary, tokens=4096)
    assert "_scaled_mm" not in map(read.op_name, filter(ops.is_matmul, compiled.forward.graph.nodes))


@pytest.mark.slow
@pytest.mark.parametrize("job", against_checkpointing.JOBS)
def test_peak_against_checkpointing(job, device):
    against_checkpointing.check(job, device)
