"""A setting of the compiler, such as `torch._dynamo.config.cache_size_limit`, holds only in its own thread.

So a model that runs in a worker thread silently gets the defaults. We let what the job sets, or patches for a
block, hold in all threads again. What torch sets while it compiles stays in its thread, since sharing that
was a race.
"""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.declaration import Call, Change, Patch, Probe, Wrap


def _install(original: Callable[..., None], module: Any) -> None:
    from compat.patches.old_behaviour._shared_settings import share

    original(module)
    share(module)


def _share_existing() -> None:
    from compat.patches.old_behaviour._shared_settings import share_all

    share_all()


def _stop_sharing() -> None:
    from compat.patches.old_behaviour._shared_settings import stop_sharing

    stop_sharing()


def _probe() -> int:
    from concurrent.futures import ThreadPoolExecutor

    config = torch._dynamo.config
    config.cache_size_limit = 99
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(getattr, config, "cache_size_limit").result()


PATCH = Patch(
    name="config_in_threads",
    summary="A setting of the compiler does not reach other threads",
    range=">=2.12",
    upstream="https://github.com/pytorch/pytorch/issues/186537",
    change=Change(
        "2.12",
        (Call(("torch._[dfi]*.config.*", "torch.compiler.config.*"), beside=("concurrent", "threading")),),
    ),
    edits=(Wrap("torch.utils._config_module:install_config_module", _install),),
    on_apply=_share_existing,
    on_revert=_stop_sharing,
    probe=Probe(_probe, 99),
)
