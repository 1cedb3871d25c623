"""Torch's fused attention kernels, called so that the backward needs only the result and its log-sum-exp.

Operands are 1 by heads by tokens by features. `bias` is added to the scores.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten
# The memory-efficient kernel reads the rows of a bias, and of the log-sum-exp, in steps of this many.
ALIGNMENT = 32


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float

    @property
    def suits_flash(self) -> bool:
        """On CUDA. Asked with gradients on, since the backward supports fewer sizes than the forward."""
        if not self.query.is_cuda or self.bias is not None:
            return False
        arguments: list[Any] = [
            *(each.detach().requires_grad_() for each in self[:3]),
            None,
            0.0,
            False,
            True,
        ]
        with torch.enable_grad():
            return bool(cuda.can_use_flash_attention(cuda.SDPAParams(*arguments)))

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    def ungrouped(self) -> tuple[Tensor, Tensor, Tensor]:
        """With a key and a value for each head of the query, which all kernels accept."""
        if self.group == 1:
            return self.query, self.key, self.value
        key, value = (each.repeat_interleave(self.group, dim=1) for each in (self.key, self.value))
        return self.query, key, value


def exist_for(device: torch.device, dtype: torch.dtype | None) -> bool:
    """`dtype` is the model's. Before Ampere, torch runs attention in bfloat16 unfused."""
    if device.type != "cuda":
        return device.type == "cpu"
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) >= (8, 0)


def _no_dropout(device: torch.device | str, dtype: torch.dtype, *shape: int) -> tuple[Tensor, Tensor]:
    """In place of the random state, which is read only with dropout."""
    return torch.empty(shape, dtype=dtype, device=device), torch.empty((), dtype=dtype, device=device)


def forward(call: Call) -> tuple[Tensor, Tensor]:
    if call.suits_flash:
        results = aten._scaled_dot_product_flash_attention(*call[:3], 0.0, call.is_causal, scale=call.scale)
    elif call.query.is_cuda:
        results = aten._scaled_dot_product_efficient_attention(
            *call.ungrouped(), call.bias, True, 0.0, call.is_causal, scale=call.scale
        )
    else:
        results = aten._scaled_dot_product_flash_attention_for_cpu(
            *call.ungrouped(), 0.0, call.is_causal, attn_mask=call.bias, scale=call.scale
        )
    return results[0], results[1][..., : call.query.shape[2]]


def backward(call: Call, gradient: Tensor, result: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`gradient` and `result` are stored token by token, as the CUDA kernels store their own result."""
    queries, keys = call.query.shape[2], call.key.shape[2]
    if call.suits_flash:
        sizes = (None, None, queries, keys)
        state = _no_dropout(lse.device, torch.uint64, 2)
        return aten._scaled_dot_product_flash_attention_backward(
            gradient,
            *call[:3],
            result,
            lse.contiguous(),
            *sizes,
            0.0,
            call.is_causal,
            *state,
            scale=call.scale,
        )
    if call.query.is_cuda:
        padding = 0 if torch.version.hip else -queries % ALIGNMENT  # ROCm's kernel has none
        padded = F.pad(lse, (0, padding), value=float("inf")).contiguous()
        saved = (*call.ungrouped(), call.bias, result, padded, *_no_dropout("cpu", torch.int64))
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            gradient, *saved, 0.0, [True, True, True, False], call.is_causal, scale=call.scale
        )
    else:
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient,
            *call.ungrouped(),
            result,
            lse,
            0.0,
            call.is_causal,
            attn_mask=call.bias,
            scale=call.scale,
        )
    if call.group == 1:
        return gradients[:3]
    of_key, of_value = (each.unflatten(1, (-1, call.group)).sum(2) for each in gradients[1:3])
    return gradients[0], of_key, of_value
