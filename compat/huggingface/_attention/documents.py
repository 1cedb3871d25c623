"""Find the documents that are packed into the rows of a batch, and keep them apart in any mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Documents(NamedTuple):
    """Rows by tokens, on the CPU. Padding belongs to the document before it, or else to the row's first."""

    # For each token, where its document starts and ends.
    first: Tensor
    end: Tensor
    is_token: Tensor


def text_positions(positions: Any) -> Tensor | None:
    """M-RoPE has three axes, which say nothing of documents. A fourth comes first, and counts the text."""
    if type(positions) is not Tensor or positions.is_meta or positions.shape[-1] < 2:
        return None
    if positions.ndim == 3 and len(positions) == 4:
        return positions[0]
    return positions if positions.ndim == 2 else None


def find(positions: Tensor, mask: Tensor | None, rows: int, first_position: int) -> Documents | None:
    """None if each row holds one. `mask` is the padding mask."""
    length = positions.shape[1]
    if len(positions) not in (1, rows) or (mask is not None and len(mask) != rows):
        return None
    is_token = torch.ones(rows, length, dtype=torch.bool, device="cpu")
    if mask is not None:
        is_token = F.pad(mask.cpu().bool(), (0, length - mask.shape[1]))
    starts = (positions.cpu() == first_position) & is_token & (is_token.cumsum(1) > 1)
    if not starts.any():
        return None
    places = torch.arange(length, device="cpu")
    ends = torch.where(starts.roll(-1, 1), places + 1, length)
    return Documents((places * starts).cummax(1).values, ends.flip(1).cummin(1).values.flip(1), is_token)


def kept_apart(
    sees: Callable[..., Tensor], documents: Documents, keys: int, device: torch.device, *, is_plain: bool
) -> Callable[..., Tensor]:
    """A mask function for `keys` keys. A plain one knows only distances, windows and chunks."""
    first = F.pad(documents.first, (0, keys - documents.first.shape[1]), value=-1)
    # Chunks are counted from a row's first token, and each document must have its own.
    shift = (first - documents.is_token.byte().argmax(1, keepdim=True)).clamp(min=0).to(device)
    first = first.to(device)

    def sees_in_its_document(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        places = (query - shift[row, query], key - shift[row, key]) if is_plain else (query, key)
        return sees(row, head, *places) & (first[row, query] == first[row, key])

    return sees_in_its_document


def boundaries(documents: Documents, device: torch.device) -> dict[str, Any]:
    """The arguments of a padding-free batch. Each stretch of padding is a sequence of its own."""
    first, _, is_token = documents
    changes = is_token != is_token.roll(1, 1)
    starts = first == torch.arange(first.shape[1], device="cpu")
    if (changes & is_token & ~starts & (is_token.cumsum(1) > 1)).any():
        raise ValueError("this attention cannot keep packed documents apart if one has padding inside it")
    edges = F.pad((starts | changes).flatten().nonzero()[:, 0], (0, 1), value=first.numel())
    on_device, longest = edges.to(device, torch.int32), int(edges.diff().max())
    return {
        "cu_seq_lens_q": on_device,
        "cu_seq_lens_k": on_device,
        "max_length_q": longest,
        "max_length_k": longest,
    }
