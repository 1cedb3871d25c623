"""DeepSpeed's configured limits, in elements."""

from dataclasses import dataclass

from compat.zero3._deepspeed import Engine, Zero3Parameter, zero3_parameters

# DeepSpeed's defaults exceed a small model, which would then be gathered whole.
_LARGEST_SHARE_OF_MODEL = 1 / 4


@dataclass(frozen=True)
class Limits:
    prefetch: int
    live: int
    reuse_distance: int
    reduce: int

    @staticmethod
    def of(engine: Engine) -> "Limits":
        numel = sum(Zero3Parameter(param).numel for param in zero3_parameters(engine.module))
        share = int(numel * _LARGEST_SHARE_OF_MODEL)
        configured = engine.settings()
        return Limits(
            prefetch=min(configured.prefetch, configured.live, share),
            live=configured.live,
            reuse_distance=min(configured.reuse_distance, configured.live, share),
            reduce=min(configured.reduce, share),
        )
