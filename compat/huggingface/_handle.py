"""The entry point, and the handle that it returns."""

from typing import Any, Literal

from compat.huggingface import _edits, _report, _structure, _transformers
from compat.huggingface._calls import Calls
from compat.huggingface._notes import log
from compat.huggingface._report import Report
from compat.huggingface._settings import Settings


class Unsupported(ValueError):
    """A kind of model that `compile` is not for."""


class Handle:
    """What `compile` returns. Print it after a step to see what each part got.

    The model stays compiled whether or not it is kept.
    """

    def __init__(self, structure: _structure.Structure, settings: Settings) -> None:
        self._calls = Calls(structure, settings)
        self._mark = _edits.Mark(self._calls.parts)
        vars(structure.decoder)[_edits.MARK] = self._mark

    def report(self) -> Report:
        """Of the latest training step. Printing the handle shows the same."""
        return _report.make(self._calls)

    def remove(self) -> None:
        """Return the model to its own code. A second call does nothing."""
        attributes = vars(self._calls.structure.decoder)
        if attributes.get(_edits.MARK) is self._mark:
            del attributes[_edits.MARK]
            self._calls.remove()

    def __str__(self) -> str:
        return str(self.report())


def is_compiled(model: Any) -> bool:
    return any(vars(module).get(_edits.MARK) for module in model.modules())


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
    if lost := _transformers.missing():
        log.warning(
            "compat: huggingface: this transformers lacks names that we use, so %s", ", and ".join(lost)
        )
    _edits.apply()
    return Handle(structure, settings)
