"""The state that one of torch's optimizers starts from, made without a step."""

import collections
import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def innermost(optimizer: Any) -> Any:
    """Accelerate and others wrap the optimizer that holds the state."""
    while getattr(getattr(optimizer, "optimizer", None), "state", None) is optimizer.state:
        optimizer = optimizer.optimizer
    return optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gets_dummy_step(optimizer: Any) -> bool:
    """Whether `torch.distributed.checkpoint` steps this optimizer to give it state."""
    return not optimizer.state and all(parameter.grad is None for parameter in parameters_of(optimizer))


def is_torchs_own(optimizer: Any) -> bool:
    methods = [inspect.unwrap(getattr(type(optimizer), name, type)) for name in ("step", "_init_group")]
    return all(getattr(method, "__module__", "").startswith("torch.optim.") for method in methods)


def starts_exactly(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether the starting state of one of torch's optimizers is as good as none."""
    # These two copy the rate of their first step, and SGD knows its first step by the missing buffer.
    return not isinstance(optimizer, torch.optim.Rprop | torch.optim.ASGD) and not group.get("dampening")


@torch.no_grad()
def starting_entry(optimizer: Any, group: dict[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """A twin of the optimizer makes it, with no arithmetic and so with no collective."""
    if isinstance(optimizer, torch.optim.SGD):
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    stand_in = parameter.detach()
    stand_in.grad = parameter.detach()  # only its layout is read
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=collections.defaultdict(dict))
    # Its other arguments are lists for it to fill, and in torch 2.6 one setting of AdamW.
    _, *names = inspect.signature(twin._init_group).parameters
    twin._init_group(
        {**group, "params": [stand_in]}, *(group[name] if name == "amsgrad" else [] for name in names)
    )
    return dict(twin.state[stand_in])


@contextlib.contextmanager
def starting_entries(optimizers: Iterable[Any]) -> Iterator[set[torch.Tensor]]:
    """Within this, trainable parameters that were never updated have state. It gives those parameters."""
    earlier = {}
    try:
        for optimizer in map(innermost, optimizers):
            if gets_dummy_step(optimizer) or not is_torchs_own(optimizer):
                continue
            for group in optimizer.param_groups:
                for parameter in group["params"] if starts_exactly(optimizer, group) else ():
                    if not parameter.requires_grad or optimizer.state.get(parameter):
                        continue
                    # Torch refuses some parameters only once they have a gradient, and these may get none.
                    with contextlib.suppress(RuntimeError, KeyError):
                        if entry := starting_entry(optimizer, group, parameter):
                            earlier[optimizer, parameter] = optimizer.state.get(parameter)
                            optimizer.state[parameter] = entry
        yield {parameter for _, parameter in earlier}
    finally:
        for (optimizer, parameter), empty in earlier.items():
            if empty is None:
                del optimizer.state[parameter]
            else:
                optimizer.state[parameter] = empty
