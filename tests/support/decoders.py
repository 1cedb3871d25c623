"""Small decoders in many architectures, with sizes that tempt a pass to mistake an axis."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from llama import Norm, rotate
from torch import nn


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    sequence: int = 16
    hidden: int = 8
    vocabulary: int = 11
    layers: int = 2
    kv_heads: int = 2
    attention: str = "sdpa"
    layer_norm: bool = False
    parallel: bool = False
    tied: bool = False
    dropout: float = 0.0
    # An op across tokens that the pass does not know.
    cumsum: bool = False
    shift_logits: bool = False


shapes = st.builds(
    Shape,
    batch=st.sampled_from([1, 3, 16]),
    sequence=st.sampled_from([16, 17]),
    hidden=st.sampled_from([8, 16]),
    vocabulary=st.sampled_from([11, 16]),
    layers=st.integers(1, 2),
    kv_heads=st.sampled_from([1, 2]),
    attention=st.sampled_from(["sdpa", "manual", "none"]),
    dropout=st.sampled_from([0.0, 0.25]),
    **dict.fromkeys(["layer_norm", "parallel", "tied", "cumsum", "shift_logits"], st.booleans()),
)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, width = shape, shape.hidden
        self.norm = nn.LayerNorm(width) if shape.layer_norm else Norm(width)
        self.widths = [width, width * shape.kv_heads // 2, width * shape.kv_heads // 2]
        self.qkv, self.out = nn.Linear(width, sum(self.widths)), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 16), nn.Linear(16, width)

    def attend(self, x, angles):
        parts = self.qkv(x).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.shape.hidden // 2)).transpose(1, 2) for part in parts)
        q, k = (rotate(part, angles.cos(), angles.sin()) for part in (q, k))
        if self.shape.attention == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        elif self.shape.attention == "manual":
            mixed = (q @ k.mT).softmax(-1) @ v
        else:
            mixed = q * k + v
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x, angles):
        normed = self.norm(x)
        x = x + F.dropout(self.attend(normed, angles), self.shape.dropout)
        wide = F.gelu(self.up(normed if self.shape.parallel else self.norm(x)))
        return x + F.dropout(
            self.down(wide.cumsum(1) / 16 if self.shape.cumsum else wide), self.shape.dropout
        )


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.positions = nn.Parameter(torch.randn(shape.sequence, shape.hidden))
        self.register_buffer("angles", torch.randn(shape.sequence, shape.hidden // 2))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.head = Norm(shape.hidden), nn.Linear(shape.hidden, shape.vocabulary, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids, labels):
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, self.angles[: ids.shape[1]])
        logits = self.head(self.norm(x)).float()
        if self.shape.shift_logits:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build(shape, device):
    """A model, and inputs in which a third of the labels are ignored."""
    torch.manual_seed(0)
    ids, labels = (
        torch.randint(shape.vocabulary, (shape.batch, shape.sequence), device=device) for _ in "il"
    )
    labels[:, ::3] = -100
    return Decoder(shape).to(device), (ids, labels)
