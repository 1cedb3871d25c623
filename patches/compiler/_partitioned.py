"""How a ZeRO-3 parameter looks to the compiler. Nothing here imports deepspeed."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary


class FullForm(NamedTuple):
    """All that a graph may assume about a parameter, whether it is released or gathered."""

    kind: type
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_inference: bool


class TracedAtFullShape(dict[str, Any]):
    """Marks Dynamo's record of the size and stride of a parameter that it traced at `ds_shape`."""

    form: FullForm


def full_form(tensor: Any) -> FullForm | None:
    """None for anything but a ZeRO-3 parameter in one of its two states."""
    if not isinstance(tensor, torch.Tensor):
        return None
    # Not getattr: a tensor subclass may answer that with code of its own.
    attributes = vars(tensor)
    if "ds_id" not in attributes or "ds_shape" not in attributes or is_traceable_wrapper_subclass(tensor):
        return None
    shape = tuple(attributes["ds_shape"])
    if tensor.shape != (0,) and not (tensor.shape == shape and tensor.is_contiguous()):
        return None
    return FullForm(
        type(tensor), shape, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_inference()
    )


# One stand-in per parameter, since a fake mode tells aliases apart by identity.
_stand_ins = WeakIdKeyDictionary()


def stand_in(parameter: torch.Tensor, form: FullForm) -> torch.Tensor:
    """A tensor of the full shape that holds no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import _disable_current_modes

    known_form, tensor = _stand_ins.get(parameter, (None, None))
    if known_form != form:
        with _disable_current_modes(), torch.inference_mode(form.is_inference), FakeTensorMode():
            tensor = torch.empty(form.shape, dtype=form.dtype, device=form.device)
            tensor.requires_grad_(form.requires_grad)
        vars(tensor).update(
            _is_param=isinstance(parameter, torch.nn.Parameter),
            # A symbolic size would be read from the real, empty tensor at run time.
            _dynamo_static_indices=set(range(len(form.shape))),
        )
        _stand_ins[parameter] = form, tensor
    return tensor


def released_parameter(*shape: int, dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Any:
    """A parameter as ZeRO-3 leaves it between uses, for probes."""
    parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype, device=device), dtype.is_floating_point)
    vars(parameter).update(ds_id=id(parameter), ds_shape=torch.Size(shape))
    return parameter
