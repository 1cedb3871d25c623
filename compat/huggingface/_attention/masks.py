"""What becomes of transformers' masks in a step of ours, and the attention that takes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from compat.huggingface import _foreign, _transformers
from compat.huggingface._attention import kernels
from compat.huggingface._attention.documents import Documents, kept_apart
from compat.huggingface._attention.layout import HasGaps, Layout, causal_ranges, lay_out, ranges_of
from compat.huggingface._attention.op import attend
from compat.huggingface._attention.scores import SEES, MaskValues, name_of
from compat.huggingface._deferred import Deferred
from compat.huggingface._step import Step


class MaskInput(NamedTuple):
    """What a graph is given in place of a mask: the arguments of `compat::dense_mask`."""

    pieces: Tensor
    ranges: Tensor
    seen: float
    hidden: float
    dtype: torch.dtype


class Mask(Deferred):
    in_pieces: Layout
    entries: MaskValues

    def for_a_graph(self) -> MaskInput:
        return MaskInput(*self.in_pieces, float(self.entries.seen), float(self.entries.hidden), self.dtype)

    @property
    def has_layout(self) -> bool:
        """False once it has been written to, or if other code expects to be given it."""
        is_intact = self.computed is None or not self.computed._version
        return is_intact and not _foreign.is_attention_replaced()

    def take_over(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "to" and not kwargs.get("copy"):  # a device map does this to every input of a block
            like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
            return self._to(like.device, like.dtype)
        if name == "__getitem__" and self._is_all(args[0]):  # Gemma 4 cuts it before its last layers
            return self
        # FSDP2 and DeepSpeed ask these.
        return {"requires_grad": False, "detach": self}.get(name, NotImplemented)

    def _is_all(self, index: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        are_slices = all(each is ... or isinstance(each, slice) for each in parts)
        return are_slices and torch.empty(self.shape, device="meta")[index].shape == self.shape

    def _to(self, device: torch.device, dtype: torch.dtype) -> "Mask":
        if (device, dtype) == (self.device, self.dtype):
            return self
        compute = self.compute
        moved = Mask.of(self.shape, dtype, device, lambda: compute().to(device, dtype))
        moved.entries = self.entries.to(dtype)
        moved.in_pieces = self.in_pieces._replace(ranges=self.in_pieces.ranges.to(device))
        return moved


def _is_plain(asked: dict[str, Any]) -> bool:
    """The flag says that nothing but a window or chunks were laid over the causal mask."""
    return bool(asked.get("allow_is_causal_skip"))


def _slides(sees: Callable[..., Tensor], reach: int) -> bool:
    """Whether the reach is a window's, and not a chunk's. The whole mask need then not be read."""
    zero, one, query = torch.tensor([0, 1, reach], device="cpu")
    too_far, near = sees(zero, zero, query, zero), sees(zero, zero, query, one)
    return bool(near) and not too_far and bool(sees(zero, zero, query - 1, zero))


def _ranges(
    part: Callable[[slice, slice], Tensor], asked: dict[str, Any], documents: Documents | None
) -> Tensor:
    """They are read from the model's own mask function, so they hold for any pattern that it has."""
    rows, length, padding = asked["batch_size"], asked["q_length"], asked.get("attention_mask")
    bounds = torch.tensor([0, length], device="cpu")[:, None, None].repeat(1, rows, length)
    if documents:
        bounds = torch.stack([documents.first, documents.end])
    if _is_plain(asked):
        reach = asked.get("local_size") or length + 1
        bounds[1] = torch.arange(1, length + 1, device="cpu")
        bounds[0].clamp_(min=bounds[1] - reach)
        if not documents and (reach > length or _slides(asked["mask_function"], reach)):
            padding = (
                torch.ones(rows, length, dtype=torch.bool, device="cpu") if padding is None else padding.cpu()
            )
            ranges = causal_ranges(F.pad(padding, (0, length - padding.shape[1])))
            ranges[0].clamp_(min=bounds[0])
            return ranges
    if torch.device(asked["device"]).type == "meta":  # the costs do not depend on them
        return bounds
    return ranges_of(part, bounds, torch.device(asked["device"]))


def _deferred(
    step: Step, dense: functools.partial[Any], asked: dict[str, Any], documents: Documents | None
) -> Tensor | None:
    rows, length, padding = asked["batch_size"], asked["q_length"], asked.get("attention_mask")
    device, is_eager = torch.device(asked["device"]), dense.func is _transformers.eager_mask
    if asked["kv_length"] != length:
        return dense()
    needs_none = (_is_plain(asked) and not is_eager) or asked.get("allow_is_bidirectional_skip")
    # Torch has no fused attention on the meta device, where `fit` runs.
    if (
        needs_none
        and device.type != "meta"
        and length < (asked.get("local_size") or length + 1)
        and not documents
    ):
        asked = asked | {"attention_mask": (padding := None if padding is None else padding.cpu())}
        if padding is None or (padding.shape[1] >= length and padding[:, :length].all()):
            return None
    if not is_eager and not kernels.exist_for(device, asked.get("dtype")):
        step.note_dense_mask("torch has no fused attention for this device and dtype")
        return dense()

    def part(queries: slice, keys: slice) -> Tensor:
        sizes = {"q_length": queries.stop - queries.start, "kv_length": keys.stop - keys.start}
        skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        offsets = {"q_offset": queries.start, "kv_offset": keys.start}
        return _transformers.sdpa_mask(**dense.keywords | offsets | sizes | skips)  # type: ignore[misc]

    try:
        ranges = _ranges(part, asked, documents)
    except HasGaps:
        step.note_dense_mask("there are masked tokens between those that a token sees")
        return dense()
    dtype = asked.get("dtype", torch.float32) if is_eager else torch.bool
    whole = functools.partial(dense, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = Mask.of((rows, 1, length, length), dtype, device, whole)
    mask.entries = MaskValues(0.0, torch.finfo(dtype).min, name_of(dtype)) if is_eager else SEES
    mask.in_pieces = lay_out(ranges, device)
    return mask


def make_mask(step: Step, stock: Callable[..., Any], /, *args: Any, **asked: Any) -> Any:
    """In place of `stock`, which is the mask function of any kind of attention."""
    is_ours = any(asked.get("config") is config for config in step.configs)
    if args or not is_ours or not asked.keys() >= _transformers.MASK_ARGUMENTS:
        return stock(*args, **asked)
    if asked["q_offset"] or asked["kv_offset"]:  # the tokens continue those of a cache
        return stock(**asked)
    dense, documents = functools.partial(stock, **asked), step.documents
    fits = documents and documents.first.shape == (asked["batch_size"], asked["q_length"])
    if documents and fits and asked["kv_length"] >= asked["q_length"]:
        sees = kept_apart(
            asked["mask_function"], documents, asked["kv_length"], asked["device"], is_plain=_is_plain(asked)
        )
        dense = functools.partial(
            dense, mask_function=sees, allow_is_causal_skip=False, allow_is_bidirectional_skip=False
        )
        asked, step.has_kept_apart = asked | {"allow_is_bidirectional_skip": False}, True
    else:
        documents = None
    is_transformed = torch._C._are_functorch_transforms_active()
    is_known = _transformers.sdpa_mask and stock in (_transformers.sdpa_mask, _transformers.eager_mask)
    if not step.saves_memory or not is_known or is_transformed:
        return dense()
    if not _transformers.has_stock_sdpa() or _foreign.is_attention_replaced():
        if (mask := dense()) is not None:
            step.note_dense_mask("other code has replaced torch's attention")
        return mask
    return _deferred(step, dense, asked, documents)


def _suits(layout: Layout, query: Tensor, key: Tensor, rest: Any, kwargs: Any) -> bool:
    extras = [*rest, *(kwargs.get(name) for name in _transformers.ATTENTION_EXTRAS)]
    is_square = query.shape[2] == key.shape[2] == layout.ranges.shape[2]
    fits = is_square and query.shape[0] == key.shape[0] == layout.ranges.shape[1]
    has_extras = any(each is not None and not isinstance(each, bool) for each in extras)
    return fits and not has_extras


def attention(
    original: Callable[..., Any],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float,
    scaling: float | None,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """Around transformers' `sdpa` function. It serves the blocks that have no graph."""
    is_ours = not torch.compiler.is_dynamo_compiling() and isinstance(attention_mask, Mask)
    if is_ours and attention_mask.has_layout and attention_mask.entries == SEES:
        layout = attention_mask.in_pieces
        if _suits(layout, query, key, rest, kwargs):
            return attend(query, key, value, layout, scaling, dropout).transpose(1, 2).contiguous(), None
    return original(module, query, key, value, attention_mask, dropout, scaling, *rest, **kwargs)
