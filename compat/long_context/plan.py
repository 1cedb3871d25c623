"""What was decided for each graph."""

from collections import deque
from dataclasses import dataclass, field


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. For dynamic shapes they are those of the call that was compiled."""

    sequence: int
    # "stock", "recompute" or "recompute attention"; "half" where only the first blocks are affected.
    strategy: str
    chunk_tokens: int | None
    # Bytes kept for the backward, by the op that made them.
    saved: dict[str, int]
    predicted_peak: int
    # Recomputed FLOPs as a share of those of a step that recomputes nothing.
    extra_flops: float
    fallbacks: tuple[str, ...]
    # What the predicted peak consists of, largest first. Filled in once the plan is made.
    at_peak: dict[str, int] = field(default_factory=dict, init=False, compare=False)

    def __str__(self) -> str:
        chunks = f" in chunks of {self.chunk_tokens}" if self.chunk_tokens else ""
        largest = [f"{part} {format_bytes(size)}" for part, size in self.at_peak.items()][:2]
        return "; ".join(
            [
                f"sequence {self.sequence}: {self.strategy}{chunks}, "
                f"saves {format_bytes(sum(self.saved.values()))}, "
                f"predicted peak {format_bytes(self.predicted_peak)}, {self.extra_flops:.1%} extra FLOPs",
                *([f"largest at the peak: {', '.join(largest)}"] if largest else []),
                *self.fallbacks,
            ]
        )


recorded: deque[Plan] = deque(maxlen=1000)


def plans() -> list[Plan]:
    """The plans of the graphs that this process has partitioned, oldest first.

    A graph that torch loads from its disk cache is not partitioned again, and has no entry.
    """
    return list(recorded)
