"""The options of `min_cut`."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_TOO_LARGE = 2**63


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < _TOO_LARGE


def parse_bytes(size: int | str) -> int:
    count: Any = size
    if isinstance(size, str) and (parts := re.fullmatch(r"\s*(\d+)\.?(\d*)\s*([a-z]*)\s*", size.lower())):
        units = {name.lower(): factor for name, factor in _UNITS.items()}
        whole, fraction, unit = parts.groups()
        count = int(whole + fraction) * units.get(unit or "b", 0) // 10 ** len(fraction)
    if not _is_count(count):
        raise ValueError(
            f"peak_memory must be a positive number of bytes below 2**63, or a size such as '120MiB', "
            f"not {size!r}; the units: {', '.join(_UNITS)}"
        )
    return int(count)


@dataclass(frozen=True)
class Options:
    min_sequence: int = 4096
    chunk_tokens: int | Literal["auto"] | None = None
    recompute_attention: bool = False
    peak_memory: int | str | None = None
    # Such a graph gains only in the whole stack, and shares its mask with the other blocks.
    is_one_block: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not _is_count(self.min_sequence):
            raise ValueError(f"min_sequence must be a positive integer, not {self.min_sequence!r}")
        if not _is_count(self.chunk_tokens) and self.chunk_tokens not in (None, "auto"):
            raise ValueError(
                f"chunk_tokens must be a positive integer, 'auto' or None, not {self.chunk_tokens!r}"
            )
        if not isinstance(self.recompute_attention, bool):
            raise ValueError(f"recompute_attention must be True or False, not {self.recompute_attention!r}")
        if self.peak_memory is not None:
            object.__setattr__(self, "peak_memory", parse_bytes(self.peak_memory))

    @property
    def fixes_the_plan(self) -> bool:
        """Whether the user has chosen a way to save memory, which then needs no predicted gain."""
        return bool(self.chunk_tokens or self.recompute_attention)
