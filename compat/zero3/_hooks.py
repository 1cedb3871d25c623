"""Takes ZeRO's module hooks out, and puts them back in their places among the user's."""

import weakref
from collections import OrderedDict
from typing import Any

from compat.zero3._deepspeed import Engine


class ZeroHooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._suspended: OrderedDict[int, Any] = OrderedDict()

    def suspend(self) -> None:
        """May be repeated: libraries remove these hooks around `generate` and register new ones."""
        for handle in self._engine.module_hooks():
            hooks = handle.hooks_dict_ref()
            if hooks is not None and hooks is not self._suspended and handle.id in hooks:
                successors = list(hooks)[list(hooks).index(handle.id) + 1 :]
                self._suspended[handle.id] = handle, hooks, hooks.pop(handle.id), successors
                # A hook that is removed meanwhile, as by `engine.destroy()`, must not come back.
                handle.hooks_dict_ref = weakref.ref(self._suspended)

    def restore(self) -> None:
        while self._suspended:
            key, (handle, hooks, hook, successors) = self._suspended.popitem()
            handle.hooks_dict_ref = weakref.ref(hooks)
            hooks[key] = hook
            for successor in successors:
                if successor in hooks:
                    hooks.move_to_end(successor)
