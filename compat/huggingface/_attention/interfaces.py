"""What we put in place of `sdpa` in transformers' two registries, for the length of a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from compat.huggingface._attention import kernels
from compat.huggingface._attention.layout import HasGaps, Layout, causal_ranges, lay_out, ranges_of
from compat.huggingface._attention.op import attend
from compat.huggingface._deferred import Deferred

_SDPA = "sdpa"


class Mask(Deferred):
    in_pieces: Layout

    def take_over(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # FSDP2 and DeepSpeed ask this of every input of a block.
        return {"requires_grad": False, "detach": self}.get(name, NotImplemented)


def _make_mask(note: Callable[[str], None], **asked: Any) -> Tensor | None:
    """The ranges are read from the model's own mask function, so they hold for any pattern that it has."""
    dense: Callable[..., Any] = functools.partial(masking_utils.sdpa_mask, **asked)
    rows, length, padding = asked["batch_size"], asked["q_length"], asked["attention_mask"]
    device = torch.device(asked["device"])
    is_square = asked["kv_length"] == length and not asked["q_offset"] and not asked["kv_offset"]
    if not is_square or asked.get("allow_is_bidirectional_skip"):
        return dense()
    # The flag says that nothing but a window was laid over the causal mask.
    is_causal = asked.get("allow_is_causal_skip") and length < (asked.get("local_size") or length + 1)
    if is_causal and (padding is None or (padding := padding.cpu()).all()):
        return None
    if not kernels.exist_for(device, asked.get("dtype")):
        note("a dense mask, as torch has no fused attention for this device and dtype")
        return dense()

    def part(first: int, count: int) -> Tensor:
        return dense(q_offset=first, q_length=count, allow_is_causal_skip=False)

    try:
        ranges = causal_ranges(padding) if is_causal else ranges_of(part, rows, length, device)
    except HasGaps:
        note("a dense mask, as there are masked tokens between those that a token sees")
        return dense()
    mask = Mask.of((rows, 1, length, length), torch.bool, device, functools.partial(part, 0, length))
    mask.in_pieces = lay_out(ranges, device)
    return mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Layout | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Layout):
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    extras = [name for name in ("softcap", "position_bias", "s_aux") if kwargs.get(name) is not None]
    is_square = query.shape[2] == key.shape[2] == attention_mask.ranges.shape[2]
    fits = is_square and query.shape[0] == key.shape[0] == attention_mask.ranges.shape[1]
    if dropout or extras or not fits or (query.is_cuda and query.dtype == torch.float64):
        raise NotImplementedError("this attention needs a dense mask")
    return attend(query, key, value, attention_mask, scaling).transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def _replacing(registry: Any, stock: Callable[..., Any], ours: Callable[..., Any]) -> Iterator[None]:
    if registry[_SDPA] is not stock:
        yield
        return
    registry[_SDPA] = ours
    try:
        yield
    finally:
        del registry[_SDPA]  # only the entry that hides the stock one


def is_stock() -> bool:
    """False if another library has put its own function under that name."""
    return ALL_ATTENTION_FUNCTIONS[_SDPA] in (sdpa_attention_forward, _attention)


def deferring_masks(note: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    ours = functools.partial(_make_mask, note) if is_stock() else masking_utils.sdpa_mask
    return _replacing(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.sdpa_mask, ours)


def without_masks() -> contextlib.AbstractContextManager[None]:
    """For a projection, whose tensors have no values to read a layout from."""
    return _replacing(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, masking_utils.sdpa_mask, lambda **_: None)


def accepting_layouts() -> contextlib.AbstractContextManager[None]:
    return _replacing(ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward, _attention)
