"""State that is there only to be saved or loaded into, and that no update may see."""

from collections.abc import Callable
from typing import Any

import torch

from compat._engine.outcomes import mattered
from compat.patches.optimizers._attributes import Attributes
from compat.patches.optimizers._starting_state import is_torchs_own, parameters_of
from compat.patches.optimizers._summaries import TensorSummary, summarize, versions


def _stamp(entry: Any) -> list[Any]:
    """It changes with any load, also of equal values, and reads no tensor."""
    return [id(entry), *(map(id, entry.values()) if isinstance(entry, dict) else ()), versions(entry)]


def _tensors(summary: list[Any]) -> list[TensorSummary]:
    return [part for part in summary if isinstance(part, TensorSummary)]


def _follows_gradients(parameter: Any, summary: list[Any]) -> bool:
    """Counts and copies of the weights are the same after one real step as after the dummy step."""
    own = summarize(parameter) if isinstance(parameter, torch.Tensor) else []
    return any(part.size > 1 or part.is_zero for part in _tensors(summary) if part not in own)


class Placeholder:
    """Hooks that take the dummy step back before the first real one, unless something else was loaded.

    Between steps a parameter keeps its entry until its first update: a checkpoint without it would not load.
    """

    def __init__(self, optimizer: Any, attributes: Attributes) -> None:
        self.attributes: Attributes | None = attributes
        self.summaries = {owner: summarize(entry) for owner, entry in optimizer.state.items()}
        self.stamps = {owner: _stamp(entry) for owner, entry in optimizer.state.items()}
        self.is_recognizable = any(_follows_gradients(*item) for item in self.summaries.items())
        # A count of 0 marks an entry by itself, since no real step leaves one.
        self.is_marked = is_torchs_own(optimizer) and all("step" in e for e in optimizer.state.values())
        self.was_loaded = False
        self.aside: dict[Any, Any] = {}
        self.handles = [
            optimizer.register_step_pre_hook(self.before_step),
            optimizer.register_step_post_hook(self.after_step),
            optimizer.register_load_state_dict_post_hook(self.after_load),
        ]
        # The job's own hooks should see the optimizer as it will step.
        optimizer._optimizer_step_pre_hooks.move_to_end(self.handles[0].id, last=False)

    @property
    def is_spent(self) -> bool:
        return self.attributes is None and not self.summaries

    def _keep_what_is_untouched(self, optimizer: Any) -> None:
        state = optimizer.state
        loaded = {owner for owner in self.summaries if _stamp(state.get(owner)) != self.stamps[owner]}
        # Before the first step we also look for writes that torch does not count, as through `.data`.
        suspects = loaded if self.attributes is None else self.summaries
        changed = {owner for owner in suspects if summarize(state.get(owner)) != self.summaries[owner]}
        self.was_loaded |= bool(loaded)
        if self.attributes is not None:
            is_unclear = self.was_loaded and not self.is_recognizable and not self.is_marked
            if changed or is_unclear or not self.attributes.hold_nothing_new(optimizer):
                self.attributes = None
                changed = changed if self.is_marked else set(self.summaries)
        self.summaries = {owner: value for owner, value in self.summaries.items() if owner not in changed}
        self.stamps = {owner: _stamp(state.get(owner)) for owner in self.summaries}

    def after_load(self, optimizer: Any) -> None:
        self.was_loaded = True
        is_overridden = type(optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict
        if is_overridden and all(
            _tensors(summarize(optimizer.state.get(owner))) == _tensors(summary)
            for owner, summary in self.summaries.items()
        ):
            return  # the subclass may yet put right what torch's method garbled, such as strings
        self._keep_what_is_untouched(optimizer)
        if self.is_spent:
            self.remove()

    def remove(self) -> None:
        """Torch is looping over the load's hooks, so that one stays, with nothing left to do."""
        self.handles[0].remove()
        self.handles[1].remove()

    def take_back(self, optimizer: Any) -> None:
        self._keep_what_is_untouched(optimizer)
        if self.attributes is not None:
            self.attributes.restore(optimizer)
            self.attributes = None
            mattered("optim_state_dict_step", "torch's dummy step would have counted as a real one")
        parameters = set(parameters_of(optimizer))
        for owner in list(self.summaries):
            entry = optimizer.state.pop(owner, None)
            if entry is not None and owner in parameters:
                self.aside[owner] = entry
            else:
                del self.summaries[owner]
        self._free_what_gets_an_update()

    def _free_what_gets_an_update(self) -> None:
        for parameter in [parameter for parameter in self.aside if parameter.grad is not None]:
            del self.aside[parameter], self.summaries[parameter]

    def _then_free(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            torch.compiler.disable(self._free_what_gets_an_update)()
            return loss

        return run

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        # A subclass that calls its base's step runs the hooks again, while the entries are aside.
        if self.is_spent or self.aside:
            return None
        torch.compiler.disable(self.take_back)(optimizer)
        if self.aside and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._then_free(kwargs["closure"])}
        if self.aside and len(args) == 2 and callable(args[1]):
            return (args[0], self._then_free(args[1])), kwargs
        return None

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self.aside:
            torch.compiler.disable(self._put_back)(optimizer)

    def _put_back(self, optimizer: Any) -> None:
        for parameter, entry in self.aside.items():
            if optimizer.state.get(parameter):
                del self.summaries[parameter]
            else:
                optimizer.state[parameter] = entry
        self.aside = {}
