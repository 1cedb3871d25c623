"""After a restart or a reset, compiled code returns bfloat16 under float16 autocast, or the reverse.

The key of AOTAutograd's disk cache says whether autocast is on, but not for which device or to which dtype.
That cache is on by default from 2.7; on 2.6 the fault shows only if you switch it on.

We add the device and the dtype to the key.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Patch, Probe, Wrap


def _add_dtypes_to_key(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from compat.patches.compiler._autocast_dtypes import autocast_dtypes

    original(self, *args, **kwargs)
    self.compat_autocast_dtypes = str(autocast_dtypes())  # the key is a hash of this object's attributes


def _square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


def _probe() -> list[torch.dtype]:
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config

    dtypes = []
    # With an empty tensor and no vector-unit check, Inductor has no C++ to build.
    with functorch_config.patch(enable_autograd_cache=True), inductor_config.patch({"cpp.vec_isa_ok": False}):
        for dtype in (torch.bfloat16, torch.float16):
            torch.compiler.reset()
            with torch.autocast("cpu", dtype):
                dtypes.append(torch.compile(_square)(torch.ones(0, 0)).dtype)
    return dtypes


PATCH = Patch(
    name="autocast_disk_cache",
    summary="The compile cache serves a bfloat16 graph under float16 autocast",
    range=">=2.6,<2.13",
    upstream="https://github.com/pytorch/pytorch/pull/181564",
    edits=(
        Wrap(
            "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCacheDetails.__init__",
            _add_dtypes_to_key,
        ),
    ),
    probe=Probe(_probe, [torch.bfloat16, torch.float16]),
    changes_compiled_code=True,
)
