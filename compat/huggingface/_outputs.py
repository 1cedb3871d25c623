"""A model's output without its logits, which says so to whoever asks for them."""

import dataclasses
import functools
from typing import Any, ClassVar, NoReturn

from transformers.utils import ModelOutput


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "compat.huggingface computed this step's loss without the full logits. To read them, pass "
        "keep_logits=True to compat.huggingface.compile, or call the model without labels"
    )


class _WithoutLogits:
    """DDP and FSDP2 rebuild outputs from their type and their fields, so this has no state."""

    logits = property(_refuse)

    def __getitem__(self: Any, key: Any) -> Any:
        if key == "logits" or not (isinstance(key, str) or key in (0, slice(None, 1))):
            _refuse()
        return ModelOutput.__getitem__(self, key) if isinstance(key, str) else tuple(self.values())[key]

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return _refuse() if key == "logits" else ModelOutput.get(self, key, default)

    to_tuple = _refuse


@functools.cache
def _class_without_logits(original: type) -> type:
    namespace = {
        "__annotations__": {"logits": ClassVar},
        "logits": _WithoutLogits.logits,
        "__module__": __name__,
    }
    return dataclasses.dataclass(type(original)(original.__name__, (_WithoutLogits, original), namespace))


def without_logits(output: Any) -> Any:
    return _class_without_logits(output.__class__)(
        **{name: each for name, each in output.items() if name != "logits"}
    )
