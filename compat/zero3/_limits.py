"""DeepSpeed's configured limits, in elements."""

from dataclasses import dataclass
from typing import Any

from compat.zero3._refusals import partitioned_parameters

# DeepSpeed's defaults exceed a small model, which would then be gathered whole.
_LARGEST_SHARE_OF_MODEL = 1 / 4


@dataclass(frozen=True)
class Limits:
    prefetch: int
    live: int
    reuse_distance: int
    reduce: int

    @staticmethod
    def of(engine: Any) -> "Limits":
        numel = sum(param.ds_numel for param in partitioned_parameters(engine.module))
        share = int(numel * _LARGEST_SHARE_OF_MODEL)
        live = engine.zero_max_live_parameters()
        return Limits(
            prefetch=min(engine.zero_prefetch_bucket_size(), live, share),
            live=live,
            reuse_distance=min(engine.zero_max_reuse_distance(), live, share),
            reduce=min(engine.zero_reduce_bucket_size(), share),
        )
