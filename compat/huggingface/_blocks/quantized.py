"""The op `compat::linear_4bit`, which runs a frozen layer of bitsandbytes on any chunk of tokens.

The weight is dequantized inside it, so a graph can neither save that nor hold several at once.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from compat.huggingface import _transformers
from compat.huggingface._inside_ops import behind, key_of


def _packed(layer: Any) -> tuple[Tensor, Any]:
    """FSDP leaves the state on the layer alone."""
    return layer.weight.data, getattr(layer.weight, "quant_state", None) or layer.quant_state


def _dequantized(key: Tensor) -> Tensor:
    packed, state = _packed(behind(key))
    return sys.modules["bitsandbytes"].functional.dequantize_4bit(packed.view(-1, 1), state)


@torch.library.custom_op("compat::linear_4bit", mutates_args=())
def _linear(rows: Tensor, key: Tensor, features: int, is_backward: bool) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        if is_backward:
            return rows @ _dequantized(key).to(rows.dtype)
        return sys.modules["bitsandbytes"].matmul_4bit(rows.detach().contiguous(), *_packed(behind(key)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, key, _, ctx.is_backward = inputs
    ctx.features = rows.shape[1]
    ctx.save_for_backward(key)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _linear(gradient, *ctx.saved_tensors, ctx.features, not ctx.is_backward), None, None, None


_linear.register_fake(lambda rows, _, features, __: rows.new_empty(rows.shape[0], features))
_linear.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("compat::weight_4bit", mutates_args=())
def _weight(key: Tensor, like: Tensor, outputs: int, inputs: int) -> Tensor:
    return _dequantized(key).to(like.dtype)


_weight.register_fake(lambda _, like, *shape: like.new_empty(shape))


def _forward(self: Any, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).to(self.compute_dtype or x.dtype)
    result = torch.ops.compat.linear_4bit(rows, self.compat_key, self.out_features, False)
    if self.bias is not None:
        result = result + self.bias.to(result.dtype)
    return result.view(*x.shape[:-1], self.out_features).to(x.dtype)


def _whole_weight(self: Any, like: Tensor) -> Tensor:
    return torch.ops.compat.weight_4bit(
        self.compat_key, like.new_empty(0), self.out_features, self.in_features
    )


def stand_in(module: nn.Module, stream: Tensor) -> _transformers.StandIn | None:
    """None for all but a 4-bit linear layer."""
    if not _transformers.is_4bit_linear(module, stream.device):
        return None
    return _transformers.StandIn(
        {"forward": _forward, "compat_weight": _whole_weight}, {"compat_key": key_of(module)}
    )
