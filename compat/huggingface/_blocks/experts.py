"""The op `compat::experts`, which runs a layer's experts on a chunk of the router's choices at a time.

A *choice* is a token with one of its experts. They are sorted by expert, so a chunk reads few weights, and
an expert's gradient is a sum of few terms. The layer's own code runs, with whichever kernels it has.
"""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compat.huggingface import _transformers
from compat.huggingface._forwards import autocast_device
from compat.huggingface._inside_ops import as_outside_an_op, behind, key_of
from compat.huggingface._twins import twin_of

_LEAST_BYTES = {"cpu": 2**22}
_LEAST_BYTES_ON_A_GPU = 2**29
# Of each matmul's operand and result, as far as eager code holds them at once in its backward.
_COPIES = 2.5
# Chunks are for a batch that would take this many times their memory.
_GAIN = 2
# Torch 2.6 infers no schema from `list[Tensor]`.
_ARGUMENTS = (
    "Tensor hidden, Tensor index, Tensor weights, Tensor[] parameters, Tensor key, str adapted, "
    "ScalarType? autocast, int choices_at_once, int bytes_per_choice, int flops_per_choice, bool is_grouped"
)


def _merged(weight: Any, left: Tensor, right: Tensor, scaling: float) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return torch.baddbmm(weight() if callable(weight) else weight, left, right, alpha=scaling)


class _MergedWhenRead(dict[str, Any]):
    """Autograd then takes each merged weight's gradient to the factors before it makes the next."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value() if callable(value) else value


def _with_parameters(module: Any, tensors: Iterator[Any]) -> Any:
    own = {name: None if each is None else next(tensors) for name, each in module._parameters.items()}
    parts = {name: each and _with_parameters(each, tensors) for name, each in module._modules.items()}
    return twin_of(module, {}, {"_parameters": _MergedWhenRead(own), "_modules": parts})


def _run(
    key: Tensor, parameters: Sequence[Tensor], adapted: str, autocast: torch.dtype | None, *inputs: Tensor
) -> Tensor:
    """For each place and scaling in the JSON `adapted`, LoRA's factors follow the layer's parameters."""
    places = json.loads(adapted)
    own: list[Any] = list(parameters[: len(parameters) - 2 * len(places)])
    factors = iter(parameters[len(own) :])
    for place, scaling in places:
        own[place] = functools.cache(
            functools.partial(_merged, own[place], next(factors), next(factors), scaling)
        )
    with torch.autocast(inputs[0].device.type, autocast, autocast is not None, cache_enabled=False):
        return _with_parameters(behind(key), iter(own)).forward(*inputs).view_as(inputs[0])


def _chunks(index: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The places of some choices, their tokens, and their experts."""
    experts, places = index.flatten().sort(stable=True)
    count = -(-len(places) // size)
    for place, expert in zip(places.chunk(count), experts.chunk(count), strict=True):
        yield place, place // index.shape[1], expert[:, None]


def _new_total(hidden: Tensor) -> Tensor:
    return hidden.new_zeros(hidden.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))


@torch.library.custom_op("compat::experts", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def _experts(
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    parameters: list[Tensor],
    key: Tensor,
    adapted: str,
    autocast: torch.dtype | None,
    choices_at_once: int,
    bytes_per_choice: int,
    flops_per_choice: int,
    is_grouped: bool,
) -> Tensor:
    total, weights = _new_total(hidden), weights.reshape(-1, 1)
    for places, tokens, experts in _chunks(index, choices_at_once):
        terms = _run(key, parameters, adapted, autocast, hidden[tokens], experts, weights[places])
        total.index_add_(0, tokens, terms.to(total.dtype))
        del terms
    return total.to(hidden.dtype)


@torch.library.custom_op(
    "compat::experts_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, {_ARGUMENTS}, bool[] are_trained) -> Tensor[]",
)
def _experts_backward(
    gradient: Tensor,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    parameters: list[Tensor],
    key: Tensor,
    adapted: str,
    autocast: torch.dtype | None,
    choices_at_once: int,
    bytes_per_choice: int,
    flops_per_choice: int,
    is_grouped: bool,
    are_trained: list[bool],
) -> list[Tensor]:
    """For the hidden states, the router's weights, and the parameters that are trained."""
    total, of_weights = _new_total(hidden), weights.new_empty(weights.shape)
    with as_outside_an_op(hidden.device):
        leaves = [
            each.detach().requires_grad_(flag) for each, flag in zip(parameters, are_trained, strict=True)
        ]
        for places, tokens, experts in _chunks(index, choices_at_once):
            rows, shares = hidden[tokens].requires_grad_(), weights.reshape(-1, 1)[places].requires_grad_()
            with torch.enable_grad():
                terms = _run(key, leaves, adapted, autocast, rows, experts, shares)
            terms.backward(gradient[tokens].to(terms.dtype))
            assert rows.grad is not None
            assert shares.grad is not None
            total.index_add_(0, tokens, rows.grad.to(total.dtype))
            of_weights.view(-1, 1)[places] = shares.grad
            del rows, terms
    trained = (each for each in leaves if each.requires_grad)
    of_parameters = [
        each.new_zeros(each.shape) if each.grad is None else each.grad.contiguous() for each in trained
    ]
    return [total.to(hidden.dtype), of_weights, *of_parameters]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, index, weights, parameters, key, *ctx.settings = inputs
    ctx.are_trained = [each.requires_grad for each in parameters]
    ctx.save_for_backward(hidden, index, weights, *parameters, key)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    hidden, index, weights, *parameters, key = ctx.saved_tensors
    arguments = hidden, index, weights, parameters, key, *ctx.settings, ctx.are_trained
    of_hidden, of_weights, *others = _experts_backward(gradient, *arguments)
    return (
        of_hidden,
        None,
        of_weights,
        [others.pop(0) if each else None for each in ctx.are_trained],
        *[None] * 7,
    )


def _empty_gradients(
    _: Tensor, hidden: Tensor, __: Tensor, weights: Tensor, parameters: Any, *rest: Any
) -> Any:
    trained = (each for each, is_trained in zip(parameters, rest[-1], strict=True) if is_trained)
    return [each.new_empty(each.shape) for each in (hidden, weights, *trained)]


_experts.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))
_experts.register_autograd(_differentiate, setup_context=_save)
_experts_backward.register_fake(_empty_gradients)


def _slots(module: nn.Module) -> Iterator[Tensor]:
    """In the order of `_with_parameters`."""
    yield from (each for each in module._parameters.values() if each is not None)
    for part in filter(None, module._modules.values()):
        yield from _slots(part)


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Dynamo traces this in place of the layer's own."""
    parameters, device = list(self.compat_parameters), autocast_device(hidden_states)
    for wrapper, adapter in self.compat_adapters:
        parameters += _transformers.lora_factors(wrapper, adapter)
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    rows = hidden_states.reshape(-1, hidden_states.shape[-1])
    size = self.compat_choices or self.compat_tokens * top_k_index.shape[-1]
    settings = self.compat_key, self.compat_adapted, autocast, size, *self.compat_costs
    return torch.ops.compat.experts(rows, top_k_index, top_k_weights, parameters, *settings).view_as(
        hidden_states
    )


def _choices_at_once(choices: int, bytes_per_choice: int, gradients: list[int], device: torch.device) -> int:
    """Each chunk's backward writes whole gradients of the weights. Small chunks would not repay their time,
    and from the second chunk on they exist beside their sums."""
    chunk = max(_LEAST_BYTES.get(device.type, _LEAST_BYTES_ON_A_GPU), sum(gradients))
    worthwhile = _GAIN * (chunk + max(gradients, default=0))
    return (chunk if choices * bytes_per_choice > worthwhile else worthwhile) // bytes_per_choice + 1


def stand_in(
    module: nn.Module, stream: Tensor, chunk_tokens: Any, may_trace: bool
) -> _transformers.StandIn | None:
    """None for all but a layer of experts. None too if it can be traced, and one chunk holds this batch."""
    if chunk_tokens is None or not (found := _transformers.experts_in(module, stream.device)):
        return None
    parameters = list(_slots(found.layer))
    if not all(type(each) in (Tensor, nn.Parameter) for each in parameters):
        return None
    count = getattr(found.layer, "num_experts", 1)
    # Some layers stack their experts' matrices along the rows.
    rank = max((each.ndim for each in parameters), default=0)
    matrices = [each for each in parameters if each.ndim == rank > 1]
    shapes = [each.shape[1:] if rank == 3 else (len(each) // count, each.shape[1]) for each in matrices]
    itemsize = max([2, *(each.itemsize for each in matrices)])
    bytes_per_choice = int(_COPIES * sum(map(sum, shapes)) * itemsize) or 1
    choices = stream.shape[:-1].numel() * found.experts_per_token
    if chunk_tokens == "auto":
        trained = [each.nbytes for each in matrices if each.requires_grad or found.adapters]
        size = _choices_at_once(choices, bytes_per_choice, trained, stream.device)
    else:
        size = chunk_tokens * found.experts_per_token
    if may_trace and found.is_grouped and found.layer is module and choices <= size:
        return None
    places = {id(each): place for place, each in enumerate(parameters)}
    attributes = {
        "compat_parameters": parameters,
        "compat_adapters": [each[1:3] for each in found.adapters],
        "compat_adapted": json.dumps([(places[id(each[0])], float(each[3])) for each in found.adapters]),
        "compat_key": key_of(found.layer),
        "compat_choices": size if chunk_tokens == "auto" else 0,
        "compat_tokens": chunk_tokens,
        "compat_costs": (bytes_per_choice, 2 * sum(map(math.prod, shapes)), found.is_grouped),
    }
    return _transformers.StandIn({"forward": _forward}, attributes)
