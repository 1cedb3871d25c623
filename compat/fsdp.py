"""The FSDP2 internals that frameworks import from `_fsdp_common`, under names that do not change.

All but `from_local_no_grad` are torch's own objects. Importing this module patches nothing.
"""

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.fsdp._fully_shard._fsdp_common import (
    DataParallelMeshInfo,
    DDPMeshInfo,
    FSDPMeshInfo,
    HSDPMeshInfo,
    TrainingState,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from compat.autograd import compiled_autograd_enabled

__all__ = [
    "DDPMeshInfo",
    "DataParallelMeshInfo",
    "FSDPMeshInfo",
    "HSDPMeshInfo",
    "TrainingState",
    "cast_fp_tensor",
    "chunk_with_empty",
    "from_local_no_grad",
    "get_dim0_padded_size",
    "get_dim_chunked_size",
    "is_composable_with_fsdp",
    "raise_assert_with_print",
    "to_dtype_if_needed",
]

cast_fp_tensor = _fsdp_common._cast_fp_tensor
chunk_with_empty = _fsdp_common._chunk_with_empty
get_dim0_padded_size = _fsdp_common._get_dim0_padded_size
get_dim_chunked_size = _fsdp_common._get_dim_chunked_size
is_composable_with_fsdp = _fsdp_common._is_composable_with_fsdp
raise_assert_with_print = _fsdp_common._raise_assert_with_print
to_dtype_if_needed = _fsdp_common._to_dtype_if_needed


def from_local_no_grad(local_tensor: torch.Tensor, sharding_spec: DTensorSpec) -> DTensor:
    """Wrap a local shard as a DTensor, with no copy, no collective and no autograd link to the shard.

    Under compiled autograd it is `DTensor.from_local`, which Dynamo can trace and which is differentiable.
    """
    if compiled_autograd_enabled():
        return DTensor.from_local(
            local_tensor,
            device_mesh=sharding_spec.mesh,
            placements=sharding_spec.placements,
            shape=sharding_spec.shape,
            stride=sharding_spec.stride,
        )
    return DTensor(local_tensor, sharding_spec, requires_grad=local_tensor.requires_grad)
