"""Sum the chunks of a result, such as a weight's gradient, in at least fp32."""

import functools

import torch
from torch import Tensor

# Without a kernel for it, a half-precision product is added to its total in tiles of this many entries.
TILE = 2**22


def total_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


@functools.cache
def adds_products_in_one_launch(device: torch.device) -> bool:
    """cuBLAS adds a half-precision product to an fp32 matrix, from torch 2.8 and on Ampere or later."""
    if device.type == "meta":  # a projection, which is for such a GPU
        return True
    if device.type != "cuda" or torch.version.hip or "dtype_out" not in torch.ops.aten.addmm.overloads():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """The first chunk overwrites the total."""
    kept = int(not is_first)
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=kept)
    elif total.dtype == torch.float32 and adds_products_in_one_launch(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=kept, out=total)  # type: ignore[call-overload]
    else:
        rows = max(TILE // total.shape[1], 1)
        for total_rows, left_rows in zip(total.split(rows), left.split(rows), strict=True):
            add(total_rows, left_rows @ right, is_first=is_first)


def add(total: Tensor, part: Tensor, *, is_first: bool) -> None:
    if is_first:
        total.copy_(part)
    else:
        total.add_(part)
