"""Predict the peak of a whole step from those of its parts, and choose where attention is recomputed."""

import bisect
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from compat.huggingface._compiled import Cost


class Way(enum.Enum):
    """How a block runs in one step."""

    SAVE = "attention saved"
    RECOMPUTE = "attention recomputed"
    AS_BEFORE = "as before"


class Need(NamedTuple):
    """Bytes beside the part's input: until its backward, and at most."""

    held: int = 0
    peak: int = 0


def scaled(cost: Cost, tokens: int, fixed: int) -> Need:
    """For another number of tokens. `fixed` is what surely does not grow with them. It errs high."""
    held, working = cost.held * tokens // cost.tokens, cost.peak - cost.held
    return Need(held, held + working + max(working - fixed, 0) * max(tokens - cost.tokens, 0) // cost.tokens)


@dataclass(frozen=True)
class Step:
    # For each block.
    needs: Sequence[dict[Way, Need]]
    gradients: Sequence[int]
    # The input of one block.
    stream: int
    head_peak: int
    head_gradients: int
    # Of the embeddings, and of all else that comes before the blocks.
    other_gradients: int
    offloads: bool

    def peak(self, ways: Sequence[Way], *, accumulating: bool = False) -> int:
        """Activations, scratch and, unless they exist already, gradients."""
        later = 0 if accumulating else sum(self.gradients) + self.head_gradients
        held, peaks = 0, [later + self.other_gradients + 2 * self.stream]
        for needs, gradients, way in zip(self.needs, self.gradients, ways, strict=True):
            later -= 0 if accumulating else gradients
            peaks.append(held + later + self.stream + needs[way].peak)
            if way is Way.AS_BEFORE or not self.offloads:
                held += self.stream + needs[way].held
        # The last norm keeps its input, and the head that norm's result.
        return max(*peaks, held + 2 * self.stream + self.head_peak)

    def within(self, limit: int, ways: Sequence[Way], start: int, *, accumulating: bool = False) -> list[Way]:
        """From `start` on, the fewest blocks recompute attention: the first, which hold theirs longest."""

        def recomputing(count: int) -> list[Way]:
            end = start + count
            return [
                way if index < start or way is Way.AS_BEFORE else Way.RECOMPUTE if index < end else Way.SAVE
                for index, way in enumerate(ways)
            ]

        def fits(count: int) -> bool:
            return self.peak(recomputing(count), accumulating=accumulating) <= limit

        return recomputing(bisect.bisect_left(range(len(ways) - start), True, key=fits))
