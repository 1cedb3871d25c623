"""Read and change a call of a model's `forward`, whether an argument came by name or by place."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


class Arguments:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._names = model, _names(type(model).forward)
        self.args, self.kwargs = list(args), dict(kwargs)

    def __getitem__(self, name: str) -> Any:
        return dict(zip(self._names, self.args, strict=False), **self.kwargs).get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._names[: len(self.args)]:
            self.args[self._names.index(name)] = value
        else:
            self.kwargs[name] = value

    @property
    def tokens(self) -> Tensor | None:
        """Their ids or their embeddings."""
        given = (self["input_ids"], self["inputs_embeds"])
        return next((each for each in given if isinstance(each, Tensor) and each.ndim > 1), None)

    def is_shorter_than(self, length: int) -> bool:
        return self.tokens is not None and self.tokens.shape[1] < length

    def drop_unasked_cache(self) -> None:
        """A config's `use_cache` is meant for generating. In training it holds every key and value."""
        is_asked = any(
            self[name] is not None for name in ("use_cache", "cache", "past_key_values", "cache_params")
        )
        if is_asked or "use_cache" not in self._names or self.tokens is None:
            return
        if not getattr(self._model.config.get_text_config(), "use_cache", False):
            return
        self["use_cache"] = False
        # With a cache, transformers does not look for packed sequences. Nor does it with a padding mask.
        is_checkpointed = any(
            getattr(each, "gradient_checkpointing", False) for each in self._model.modules()
        )
        if self["position_ids"] is not None and self["attention_mask"] is None and not is_checkpointed:
            self["attention_mask"] = self.tokens.new_ones(self.tokens.shape[:2], dtype=torch.long)
