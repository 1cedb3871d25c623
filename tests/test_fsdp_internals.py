import contextlib
import io

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device, run_ranks
from torch._dynamo import compiled_autograd
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from compat import fsdp


def test_training_states():
    assert [state.name for state in fsdp.TrainingState] == [
        "FORWARD",
        "PRE_BACKWARD",
        "POST_BACKWARD",
        "IDLE",
    ]


@pytest.mark.parametrize(("rows", "padded"), [(0, 0), (1, 4), (4, 4), (5, 8)])
def test_padded_size(rows, padded):
    assert fsdp.get_dim0_padded_size(torch.Size([rows, 3]), 4) == torch.Size([padded, 3])


def test_chunks_are_filled_up_with_empty_ones(device):
    whole = torch.ones(5, 3, device=device, dtype=torch.int8)
    chunks = fsdp.chunk_with_empty(whole, 4, dim=0)
    assert [chunk.shape for chunk in chunks] == [(2, 3), (2, 3), (1, 3), (0,)]
    assert (chunks[3].dtype, chunks[3].device) == (whole.dtype, whole.device)
    assert [fsdp.get_dim_chunked_size(chunk, whole.shape, dim=0) for chunk in chunks[2:]] == [(1, 3), (0, 3)]
    assert fsdp.get_dim_chunked_size(chunks[3], whole.shape, dim=1) == (5, 0)


def test_casts(device):
    real, whole = torch.ones(1, device=device), torch.ones(1, device=device, dtype=torch.int64)
    assert fsdp.to_dtype_if_needed(real, None) is real
    assert fsdp.to_dtype_if_needed(real, torch.float32) is real
    assert fsdp.to_dtype_if_needed(whole, torch.float16).dtype == torch.float16
    assert fsdp.cast_fp_tensor(torch.float16, real).dtype == torch.float16
    assert fsdp.cast_fp_tensor(torch.float32, real) is real
    assert fsdp.cast_fp_tensor(torch.float16, whole) is whole
    assert fsdp.cast_fp_tensor(torch.float16, 1.5) == 1.5


def check_mesh_infos():
    mesh = init_device_mesh(rank_device().type, (1, 2))
    both = fsdp.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    assert (both.shard_mesh_size, both.shard_mesh_rank) == (2, dist.get_rank())
    assert (both.replicate_mesh_size, both.replicate_mesh_rank) == (1, 0)
    assert isinstance(both, fsdp.FSDPMeshInfo) and isinstance(both, fsdp.DDPMeshInfo)
    assert fsdp.FSDPMeshInfo(mesh, shard_mesh_dim=1).shard_process_group is mesh.get_group(1)
    assert fsdp.DDPMeshInfo(mesh, replicate_mesh_dim=1).replicate_process_group is mesh.get_group(1)
    with pytest.raises(AssertionError, match="At least one"):
        fsdp.DataParallelMeshInfo(mesh)


def check_from_local_no_grad():
    mesh = init_device_mesh(rank_device().type, (2,))
    uneven = distribute_tensor(torch.arange(6.0).view(3, 2), mesh, [Shard(0)])
    local = uneven.to_local().clone().requires_grad_()
    eager = fsdp.from_local_no_grad(local, uneven._spec)
    with compiled_autograd._enable(lambda graph: graph):
        traceable = fsdp.from_local_no_grad(local, uneven._spec)
    assert eager.requires_grad and eager.grad_fn is None and traceable.grad_fn is not None
    for wrapped in (eager, traceable):
        assert wrapped.to_local().data_ptr() == local.data_ptr()
        assert wrapped.full_tensor().tolist() == [[0, 1], [2, 3], [4, 5]]


def check_on_ranks():
    check_mesh_infos()
    check_from_local_no_grad()
    assert fsdp.is_composable_with_fsdp(torch.nn.Linear(1, 1))
    assert not fsdp.is_composable_with_fsdp(replicate(torch.nn.Linear(1, 1)))
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(AssertionError, match="uneven"):
        fsdp.raise_assert_with_print("uneven")
    return printed.getvalue()


def test_on_two_ranks():
    assert run_ranks(check_on_ranks) == ["[Rank 0] uneven\n", "[Rank 1] uneven\n"]
