"""Drop the casts of weights that autocast has cached."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def _ops_that_selective_checkpoints_ignore() -> set[Any]:
    return getattr(sys.modules.get("torch.utils.checkpoint"), "SAC_IGNORED_OPS", set())


def drop() -> None:
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting():
        torch.clear_autocast_cache()
        # A second pass may now make a cast that the first found in the cache, so their ops would not match.
        _ops_that_selective_checkpoints_ignore().add(torch.ops.aten._to_copy.default)


def revert() -> None:
    _ops_that_selective_checkpoints_ignore().discard(torch.ops.aten._to_copy.default)


def drop_after(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:  # a load that raises has still written the weights that fit
        if not torch.compiler.is_dynamo_compiling():
            drop()
