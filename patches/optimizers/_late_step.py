"""Take the dummy step that gradients kept torch from taking, once it is certain that state is being loaded.

Only a step shows what state another library's optimizer keeps. The resume then goes as one without gradients.
"""

import weakref
from typing import Any

import torch
import torch.distributed.checkpoint.state_dict as torchs

from compat.patches.optimizers._same_draws import generators_kept
from compat.patches.optimizers._starting_state import innermost, is_torchs_own, parameters_of, starts_exactly

# By optimizer, the parameters for which that step made no entry, so that a checkpoint need have none.
_without_state: "weakref.WeakKeyDictionary[Any, set[Any]]" = weakref.WeakKeyDictionary()


def needs_no_state(optimizer: Any, parameter: Any) -> bool:
    return optimizer is not None and parameter in _without_state.get(optimizer, ())


@torch.no_grad()
def step_despite_gradients(optimizer: Any) -> None:
    gradients = {parameter: parameter.grad for parameter in parameters_of(optimizer)}
    has_gradients = any(gradient is not None for gradient in gradients.values())
    inner = innermost(optimizer)
    has_starting_values = is_torchs_own(inner) and all(starts_exactly(inner, g) for g in inner.param_groups)
    if optimizer.state or not has_gradients or has_starting_values:
        return
    # Such a step may decay or perturb the weights even at a rate of zero.
    weights = {parameter: parameter.clone() for parameter in gradients if parameter.requires_grad}
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
    for parameter in gradients:
        parameter.grad = None
    try:
        with generators_kept(list(gradients)):
            torchs._init_optim_state(optimizer)
    except Exception:  # it may need a closure; the checkpoint then says what the entries look like
        optimizer.state.clear()
    finally:
        for group, rate in rates:
            group["lr"] = rate
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for parameter, weight in weights.items():
            parameter.copy_(weight)
    if optimizer.state:
        _without_state[optimizer] = {parameter for parameter in weights if not optimizer.state.get(parameter)}
