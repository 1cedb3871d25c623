"""Give an optimizer the entries of its state that `torch.distributed.checkpoint` fails to make."""

import collections
import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compat._engine.outcomes import mattered, unmended
from compat.patches import _generators
from compat.patches.optimizers._fresh_optimizer import innermost, is_torchs_own, rewind, take_back_step

# Those that we have seen take a step and keep nothing.
_stateless: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _lacks_state(optimizer: Any) -> bool:
    """Empty state is complete for an optimizer that keeps none."""
    has_stepped = getattr(optimizer, "_opt_called", False)  # a scheduler's note
    if optimizer.state or has_stepped or optimizer in _stateless:
        return False
    is_sgd = isinstance(optimizer, torch.optim.SGD) and is_torchs_own(optimizer)
    return not is_sgd or any(group["momentum"] for group in optimizer.param_groups)


def _inner_optimizers(optimizer: Any) -> list[Any]:
    """Those that keep the state in its place, as for `ZeroRedundancyOptimizer`."""
    held: list[Any] = []
    for value in vars(optimizer).values():
        members = value.values() if isinstance(value, dict) else value
        held += members if isinstance(value, list | tuple | dict) else [value]
    return [o for o in held if isinstance(o, torch.optim.Optimizer) and o.state is not optimizer.state]


@contextlib.contextmanager
def _weights_and_generators_kept(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Another library's step may decay or perturb the weights even at a rate of zero."""
    weights = {parameter: parameter.detach().clone() for parameter in parameters if parameter.requires_grad}
    states = _generators.read(_generators.sources_of(parameters))
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, weight in weights.items():
                parameter.copy_(weight)
        for source, state in states.items():
            _generators.restore(source, state)


def init_despite_gradients(optimizer: Any, init: Callable[[Any], None]) -> None:
    """`init` is torch's dummy step, which it takes only if there is neither state nor a gradient."""
    gradients = {p: p.grad for group in optimizer.param_groups for p in group["params"]}
    if not _lacks_state(innermost(optimizer)) or all(gradient is None for gradient in gradients.values()):
        return init(optimizer)
    if inner := _inner_optimizers(innermost(optimizer)):  # we could not take back a step of theirs
        if all(map(_lacks_state, inner)):
            name = type(optimizer).__name__
            unmended("dcp_resume", f"a new {name} has no state to load into. Call zero_grad() before a load")
        return init(optimizer)
    groups_before = [dict(group) for group in optimizer.param_groups]
    for parameter in gradients:
        parameter.grad = None
    try:
        with _weights_and_generators_kept([] if is_torchs_own(innermost(optimizer)) else list(gradients)):
            init(optimizer)
        if not optimizer.state:
            _stateless.add(innermost(optimizer))
    except Exception as error:  # stock torch takes no step here, so a save must not fail
        optimizer.state.clear()
        unmended("dcp_resume", f"a new {type(optimizer).__name__} has no state to load into: {error!r}")
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    if optimizer.state:
        take_back_step(innermost(optimizer), groups_before)
        mattered(
            "dcp_resume", "a new optimizer had gradients, so a resume would have loaded none of its state"
        )
    else:
        for group, before in zip(optimizer.param_groups, groups_before, strict=True):
            group.clear()
            group.update(before)


@torch.no_grad()
def _starting_entry(optimizer: Any, group: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """State that is as good as none, or nothing. A twin makes it, so that no weight or hook is touched."""
    stand_in = torch.zeros_like(parameter)
    stand_in.grad = torch.zeros_like(parameter)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict))
    twin.param_groups = [{**group, "params": [stand_in]}]
    try:
        inspect.unwrap(type(optimizer).step)(twin)
    except (TypeError, RuntimeError, KeyError):  # it needs a closure, sparse gradients or earlier state
        return {}
    return dict(twin.state[stand_in]) if rewind(twin) else {}


@contextlib.contextmanager
def starting_entries(optimizers: Iterable[Any]) -> Iterator[None]:
    """Within this, the trainable parameters that never had a gradient have state like the others."""
    added = []
    try:
        for optimizer in map(innermost, optimizers):
            if not optimizer.state or not is_torchs_own(optimizer):
                continue
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if not parameter.requires_grad or optimizer.state.get(parameter):
                        continue
                    if not (entry := _starting_entry(optimizer, group, parameter)):
                        break  # it depends on the group's settings alone
                    optimizer.state[parameter] = entry
                    added.append((optimizer, parameter))
        if added:
            mattered(
                "dcp_resume", "a parameter never had a gradient, so the checkpoint would not have loaded"
            )
        yield
    finally:
        for optimizer, parameter in added:
            del optimizer.state[parameter]
