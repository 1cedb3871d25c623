"""Torch's `context_parallel` on two ranks. It has a ring for CUDA's kernels only, so gloo gets the CPU's."""

import pytest
import torch
import torch.distributed as dist
from support.compiling import relative_error
from support.one_line import compiled
from support.ranks import run_ranks
from support.tiny_models import HEADS, batch, step, tiny

ring = pytest.importorskip("torch.distributed.tensor.experimental._context_parallel._attention")
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def around_the_ring(op, args, kwargs):
    from torch.distributed.tensor import DTensor, Shard

    if kwargs.get("attn_mask") is not None:
        raise NotImplementedError("the ring takes no mask")
    mesh, local = args[0].device_mesh, [getattr(each, "_local_tensor", each) for each in args]
    if op is FORWARD:
        results = ring._templated_ring_attention(
            mesh.get_group(), 2, op, *local[:3], is_causal=True, **kwargs
        )[:2]
    else:
        results = ring._templated_ring_attention_backward(
            mesh.get_group(),
            2,
            op,
            local[0],
            "grad_out",
            *local[1:6],
            is_causal=True,
            dropout_p=0.0,
            **kwargs,
        )[:3]
    return tuple(DTensor.from_local(each.contiguous(), mesh, [Shard(2)]) for each in results)


def on_a_rank():
    from torch.distributed.tensor.experimental import context_parallel

    ring.custom_ops.update(dict.fromkeys([FORWARD, BACKWARD], around_the_ring))
    model, reference, handle = compiled(tiny("llama", num_key_value_heads=HEADS))
    mesh, ids = dist.init_device_mesh("cpu", (2,)), batch("none", 128, 1)["input_ids"]

    def split(positions, **more):
        parts = [ids.clone(), positions[None].clone()]
        with context_parallel(mesh, buffers=parts, buffer_seq_dims=[1, 1], no_restore_buffers=set(parts)):
            labels = {"labels": parts[0], "shift_labels": parts[0]}
            return step(model, {"input_ids": parts[0], "position_ids": parts[1], **labels, **more})

    for each in (found := split(torch.arange(128))):
        dist.all_reduce(each.div_(2))
    assert (
        relative_error(found, step(reference, {"input_ids": ids, "labels": ids, "shift_labels": ids})) < 1e-4
    )
    assert handle.report().blocks == {"checkpointed": 2}
    with pytest.raises(RuntimeError, match=r"takes no mask|broadcast"):
        split(torch.arange(128) % 50, use_cache=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks need gloo")
@pytest.mark.every_release
def test_a_split_sequence_has_one_ranks_gradients_and_packed_documents_are_refused_as_in_stock():
    run_ranks(on_a_rank)
