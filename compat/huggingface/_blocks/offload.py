"""Keep what a block saves in pinned host memory. Copies run on the compute stream."""

import contextlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class _OnHost(NamedTuple):
    memory: Tensor
    device: torch.device
    shape: torch.Size
    # The compiled backward relies on them.
    strides: tuple[int, ...]


def address(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else None


def offloading(
    block: nn.Module, stream: Tensor, inputs: list[Any]
) -> contextlib.AbstractContextManager[None]:
    """Weights stay, and so do the inputs that all blocks share, such as masks and rotary tables."""
    shared = (each for each in inputs if isinstance(each, Tensor) and each is not stream)
    staying = {None, *map(address, itertools.chain(block.parameters(), block.buffers(), shared))}

    def pack(tensor: Tensor) -> Tensor | _OnHost:
        if tensor.is_cpu or not tensor.numel() or address(tensor) in staying:
            return tensor
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        memory = torch.empty(span, dtype=tensor.dtype, device="cpu", pin_memory=True)
        memory.copy_(tensor.detach().as_strided((span,), (1,)), non_blocking=True)
        return _OnHost(memory, tensor.device, tensor.shape, tensor.stride())

    def unpack(packed: Tensor | _OnHost) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return packed.memory.to(packed.device, non_blocking=True).as_strided(packed.shape, packed.strides)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
