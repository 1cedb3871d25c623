"""Takes ZeRO's module hooks out, and puts them back in their places among the user's."""

import weakref
from collections import OrderedDict
from typing import Any


class ZeroHooks:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._suspended: OrderedDict[int, Any] = OrderedDict()

    def suspend(self) -> None:
        """May be repeated: libraries remove these hooks around `generate` and register new ones."""
        for handle in self._handles():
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

    def _handles(self) -> list[Any]:
        offload = getattr(self._optimizer, "parameter_offload", self._optimizer)
        leaf_hooks = getattr(self._optimizer, "_leaf_module_hooks", ())
        return [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks, *leaf_hooks]
