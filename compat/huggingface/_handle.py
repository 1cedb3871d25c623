"""The entry point, and the handle that it returns."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from compat.huggingface import _report, _structure
from compat.huggingface._decoder import Decoder
from compat.huggingface._head import Head
from compat.huggingface._notes import Notes
from compat.huggingface._settings import Settings


class Unsupported(ValueError):
    """A kind of model that `compile` is not for."""


class _TrueButNotInCopies:
    def __reduce__(self) -> Any:
        return bool, ()


@contextlib.contextmanager
def _gathered_at_once(block: Any) -> Iterator[None]:
    """Or ZeRO-3's hooks would be inside the graph. Once it has set its hooks, the flag must not change."""
    is_ours = not hasattr(block, "ds_id") and not hasattr(block, "_z3_leaf")
    if is_ours:
        block._z3_leaf = True
    yield
    if is_ours and not hasattr(block, "ds_id"):
        del block._z3_leaf


class Handle:
    """What `compile` returns. Print it after a step to see what each part got.

    The model stays compiled whether or not it is kept.
    """

    def __init__(self, structure: _structure.Structure, settings: Settings) -> None:
        self._notes = Notes()
        self._head = Head(structure.model, settings, self._notes)
        self._decoder = Decoder(structure, self._head, settings, self._notes)
        self._undo = contextlib.ExitStack()
        for forward in (*self._head.forwards, *self._decoder.forwards):
            self._undo.callback(forward.remove)
        for block in structure.blocks:
            if not self._decoder.kinds[block].is_left_alone:
                self._undo.enter_context(_gathered_at_once(block))
        structure.decoder._is_compiled_by_compat = _TrueButNotInCopies()
        self._undo.callback(delattr, structure.decoder, "_is_compiled_by_compat")

    def remove(self) -> None:
        """Return the model to its own code. A second call does nothing."""
        self._undo.close()

    def __str__(self) -> str:
        return _report.describe(self._decoder, self._head, self._notes)


def is_compiled(model: Any) -> bool:
    return any(getattr(module, "_is_compiled_by_compat", False) for module in model.modules())


def compile(
    model: Any,
    *,
    min_sequence: int = 1,
    chunk_tokens: int | Literal["auto"] | None = "auto",
    recompute_attention: bool | None = None,
    peak_memory: int | str | None = None,
    offload: bool = False,
    keep_logits: bool = False,
    **compile_arguments: Any,
) -> Handle:
    """Make the training steps of a transformers model take less memory, in place.

    Call it before `Trainer`, DDP, `fully_shard` or `deepspeed.initialize`. The other keyword arguments are
    those of `torch.compile`.
    """
    settings = Settings.checked(
        min_sequence=min_sequence,
        chunk_tokens=chunk_tokens,
        recompute_attention=recompute_attention,
        peak_memory=peak_memory,
        offload=offload,
        keep_logits=keep_logits,
        for_torch=compile_arguments,
    )
    structure = _structure.find(model)
    if structure.model.config.is_encoder_decoder:
        raise Unsupported(
            f"{type(structure.model).__name__} is an encoder-decoder model, which is not supported"
        )
    if is_compiled(model):
        raise ValueError("this model is already compiled: call remove() on its handle first")
    return Handle(structure, settings)
