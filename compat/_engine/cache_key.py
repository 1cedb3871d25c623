"""Keep patched and stock graphs apart in torch's compile caches.

Our part is added whenever `torch.compiler.config.cache_key_tag` is read. An assignment would be seen by
one thread only, and would be lost when the user sets a tag later.
"""

import importlib
from collections.abc import Callable
from typing import Any

from compat._engine.errors import PatchError
from compat._engine.versions import __version__

_NAME = "cache_key_tag"
_MARK = "|torch-compat-shim "


class CacheKeyTag:
    def __init__(self, describe_patches: Callable[[], list[str]]) -> None:
        self._describe_patches = describe_patches
        self._stock_class: Any = None

    def attach(self) -> None:
        if self._stock_class is not None:
            return
        config = importlib.import_module("torch.compiler.config")
        stock: Any = type(config)
        if _NAME not in getattr(config, "_config", ()):
            raise PatchError(f"torch.compiler.config: expected the setting {_NAME}, found no such name")

        def read(module: Any, name: str) -> Any:
            value = stock.__getattr__(module, name)
            if name == _NAME and (patches := self._describe_patches()):
                return f"{value or ''}{_MARK}{__version__} {' '.join(patches)}"
            return value

        def write(module: Any, name: str, value: Any) -> None:
            # `config.patch` and `+=` write back what they read.
            if name == _NAME and isinstance(value, str) and _MARK in value:
                before, _, after = value.partition(_MARK)
                value = before + after.rpartition(")")[2]
            stock.__setattr__(module, name, value)

        tagged = type(stock.__name__, (stock,), {"__getattr__": read, "__setattr__": write})
        object.__setattr__(config, "__class__", tagged)
        self._stock_class = stock

    def detach(self) -> None:
        if self._stock_class is not None:
            object.__setattr__(
                importlib.import_module("torch.compiler.config"), "__class__", self._stock_class
            )
            self._stock_class = None
