"""How long the segments of a recurrent block or of a mixer are."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from compat.huggingface._recurrent import trial

# The kernels of a segment that takes less memory than this are quicker than their launches.
_LEAST_BYTES = {"cpu": 2**25}
_LEAST_BYTES_ON_A_GPU = 3 * 2**29
# The first cut gains most, so on the CPU it comes sooner.
_LEAST_TO_HALVE = {"cpu": 2**23}
# Each adds to the weights' gradients, in their own precision.
_MOST_SEGMENTS = 16


class Work(NamedTuple):
    """As a call found it."""

    sizes: trial.Sizes
    rows: int
    # The bytes of each trained weight.
    gradients: list[int]
    device_type: str
    # How many blocks hold such states.
    equals: int

    def segments(self, tokens: int) -> int:
        """More segments need less scratch, and more states until the backward."""
        whole = self.sizes.per_token * tokens
        worthwhile = whole // _LEAST_BYTES.get(self.device_type, _LEAST_BYTES_ON_A_GPU)
        if whole >= _LEAST_TO_HALVE.get(self.device_type, math.inf):
            worthwhile = max(worthwhile, 2)
        best = round(math.sqrt(whole / max(self.equals * self.sizes.state, 1)))
        count = max(int(min(worthwhile, best, _MOST_SEGMENTS)), 1)
        # The sums of the weights' gradients are held until the last segment, which can outweigh the gain.
        return count if whole - whole / count > sum(self.gradients) else 1

    def most_tokens(self, tokens: int, chunk_tokens: Any) -> int:
        if chunk_tokens == "auto":
            return -(-tokens // self.segments(tokens))
        return min(chunk_tokens * self.rows, tokens) if chunk_tokens else tokens


def is_too_short(stream: Tensor, chunk_tokens: Any) -> bool:
    """A trial would take more memory than the batch, which one segment holds anyway."""
    return chunk_tokens == "auto" and stream.shape[:2].numel() < trial.MOST_TOKENS
