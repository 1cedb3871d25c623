"""A small Llama-style decoder in plain torch. `model(ids, labels)` is the mean cross-entropy."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


@dataclass(frozen=True)
class Config:
    layers: int = 8
    hidden: int = 256
    feed_forward: int = 704
    heads: int = 4
    kv_heads: int = 4
    vocabulary: int = 2048
    sequence: int = 4096
    # "layer" checkpoints each block; "selective" does so but keeps attention's results.
    checkpointing: str = ""


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.scale * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        linear, width = functools.partial(nn.Linear, bias=False), config.hidden
        self.head_width, self.grouped = width // config.heads, config.kv_heads != config.heads
        self.attention_norm, self.feed_forward_norm = Norm(width), Norm(width)
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = (linear(width, config.kv_heads * self.head_width) for _ in range(2))
        self.gate, self.up = (linear(width, config.feed_forward) for _ in range(2))
        self.down = linear(config.feed_forward, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            rotate(query, cos, sin), rotate(key, cos, sin), value, is_causal=True, enable_gqa=self.grouped
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _keep_attention(context: object, op: object, *args: object, **kwargs: object) -> CheckpointPolicy:
    return (
        CheckpointPolicy.MUST_SAVE if "scaled_dot_product" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE
    )


_selective = functools.partial(create_selective_checkpoint_contexts, _keep_attention)


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.checkpointing = config.checkpointing
        self.embedding = nn.Embedding(config.vocabulary, config.hidden)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm, self.head = Norm(config.hidden), nn.Linear(config.hidden, config.vocabulary, bias=False)
        width = config.hidden // config.heads
        rates = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float32) / width)
        angles = torch.outer(torch.arange(config.sequence, dtype=torch.float32), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos().to(torch.get_default_dtype()), persistent=False)
        self.register_buffer("sin", angles.sin().to(torch.get_default_dtype()), persistent=False)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x, cos, sin = self.embedding(ids), self.cos[: ids.shape[1]], self.sin[: ids.shape[1]]
        for block in self.blocks:
            if self.checkpointing == "layer":
                x = checkpoint(block, x, cos, sin, use_reentrant=False)
            elif self.checkpointing == "selective":
                x = checkpoint(block, x, cos, sin, use_reentrant=False, context_fn=_selective)
            else:
                x = block(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).float().flatten(0, 1), labels.flatten())
