"""`ImportError: cannot import name 'compiled_autograd_enabled'` from FSDP2's `_fsdp_common`.

Torch 2.12 removed that function and `detect_compiled_autograd`, which frameworks import.

We provide both. The first reads torch's flags at each call, and so works without a call to the second: FSDP2
does not make that call, so a cached flag would go stale. The second still raises if it is compiled. New code
can call [`compat.compiled_autograd_enabled()`](fsdp.md#compiled-autograd) on any release.
"""

from collections.abc import Callable

import torch

from compat._engine.declaration import Patch, Probe, Provide
from compat.autograd import compiled_autograd_enabled

_COMMON = "torch.distributed.fsdp._fully_shard._fsdp_common"


def detect_compiled_autograd() -> None:
    """For eager code only. There is nothing to refresh, because the getter is live."""
    if torch.compiler.is_compiling():
        raise AssertionError("detect_compiled_autograd() is for eager code, and was called while compiling")


def _detector() -> Callable[[], None]:
    return detect_compiled_autograd


def _getter() -> Callable[[], bool]:
    return compiled_autograd_enabled


def _probe() -> list[bool]:
    from torch._dynamo import compiled_autograd
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    def detected() -> bool:
        _fsdp_common.detect_compiled_autograd()  # type: ignore[attr-defined]
        return _fsdp_common.compiled_autograd_enabled()  # type: ignore[attr-defined]

    with compiled_autograd._enable(lambda graph: graph):
        inside = detected()
    return [inside, detected()]


PATCH = Patch(
    name="compiled_autograd",
    summary="FSDP2's detect_compiled_autograd and compiled_autograd_enabled cannot be imported",
    range=">=2.12",
    upstream="https://github.com/pytorch/pytorch/pull/174906",
    edits=(
        Provide(f"{_COMMON}:detect_compiled_autograd", _detector),
        Provide(f"{_COMMON}:compiled_autograd_enabled", _getter),
    ),
    probe=Probe(_probe, [True, False]),
)
