"""The checkpoint function that the user gave transformers for a block. We decide when it runs."""

from collections.abc import Callable
from typing import Any

from torch import nn

from compat.huggingface import _transformers
from compat.huggingface._forwards import Forward, is_training


class UsersCheckpoint:
    """It lets our calls by, whether transformers calls it around the block's `forward` or inside it."""

    def __init__(self, function: Callable[..., Any], forward: Forward) -> None:
        self.function, self._forward = function, forward

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._forward.is_outermost and is_training(self._forward.module):
            return function(*args, **kwargs)
        return self.function(function, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the model has the user's function."""
        return next, (iter([self.function]),)

    @classmethod
    def install(cls, forward: Forward) -> None:
        function = _transformers.checkpoint_of(forward.module)
        if function is not None and not isinstance(function, cls):
            _transformers.set_checkpoint(forward.module, cls(function, forward))

    @classmethod
    def remove(cls, block: nn.Module) -> None:
        if isinstance(ours := _transformers.checkpoint_of(block), cls):
            _transformers.set_checkpoint(block, ours.function)

    @classmethod
    def of(cls, block: nn.Module) -> Callable[..., Any] | None:
        """None if the user does not checkpoint the block."""
        found = _transformers.checkpoint_of(block) if _transformers.is_checkpointed(block) else None
        return found.function if isinstance(found, cls) else found
