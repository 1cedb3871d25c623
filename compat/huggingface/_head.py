"""Run the head and its loss as one graph. The model's own code decides what lies between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils import ModelOutput

from compat._shadow import shadow
from compat.huggingface import _slabs
from compat.huggingface._arguments import Arguments
from compat.huggingface._budget import scaled
from compat.huggingface._compiled import UNPLANNED, Compiled, CompileError, Cost, cause_of, unbound
from compat.huggingface._deferred import Deferred, made_real
from compat.huggingface._forwards import Forward
from compat.huggingface._logits import Change, Logits, changed
from compat.huggingface._notes import Notes
from compat.huggingface._outputs import without_logits
from compat.huggingface._settings import Settings
from compat.long_context._chunk.sizing import least_entries

NAME = "the head and its loss"
# Their hooks gather weights or pause offloading around a call, and do not mind that it returns a loss.
_INDIFFERENT = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.",
    "trl.models.activation_offloading",
)
# Eager code holds at least the logits, their log-softmax and its gradient, two of them in fp32.
_EAGER_BYTES_PER_LOGIT = 10


def _loss(
    head: Callable[..., Tensor], layer: Any, hidden: Tensor, changes: Sequence[Change], args: Any, kwargs: Any
) -> Tensor:
    return F.cross_entropy(changed(head(*layer, hidden), changes), *args, **kwargs)


def _why_not(layer: Any) -> str:
    if not hasattr(layer, "out_features") or layer._compiled_call_impl is not None:
        return "the model has no plain linear head"
    hooks = [
        *layer._forward_hooks.values(),
        *layer._backward_hooks.values(),
        *layer._backward_pre_hooks.values(),
    ]
    if not all(getattr(hook, "func", hook).__module__.startswith(_INDIFFERENT) for hook in hooks):
        return "a hook on the head expects its logits"
    return ""


def _mode(device: str) -> tuple[bool, bool, torch.dtype]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _product_dtype(hidden: Tensor) -> torch.dtype:
    _, is_autocast, dtype = _mode(hidden.device.type)
    return dtype if is_autocast and hidden.dtype != torch.float64 else hidden.dtype


class Head:
    def __init__(self, model: Any, settings: Settings, notes: Notes) -> None:
        self._model, self._settings, self._notes = model, settings, notes
        arguments = {"fullgraph": True, **settings.for_torch}
        options = settings.for_a_graph(False)
        self._compiled = Compiled(_loss, "head", options, arguments)
        self._slab_kernels = [Compiled(each, each.__name__, options, arguments) for each in _slabs.KERNELS]
        self.cost: Cost | None = None
        # Whether the step that is running will have its loss from us.
        self.is_active = self._is_left_alone = False
        # Not where the model's code needs them whole, or reads the head's weight, as TRL's and Liger's do.
        self._spares_logits = "forward" not in vars(model)
        self._forward = Forward(model, self._run_step) if self._layer is not None else None
        self.forwards = [self._forward] if self._forward else []

    @property
    def _layer(self) -> Any:
        """PEFT and `resize_token_embeddings` replace it."""
        return self._model.get_output_embeddings()

    @property
    def is_known(self) -> bool:
        return not self.is_active or self.cost is not None

    def peak(self, stream: Tensor) -> int:
        if not self.is_active:
            return 0
        # The weight's gradient, and its sum in fp32.
        fixed = 6 * sum(each.numel() for each in self._layer.parameters() if each.requires_grad)
        if self.cost:
            return scaled(self.cost, stream.shape[:-1].numel(), fixed).peak
        return self._guessed_peak(stream, fixed)

    def _guessed_peak(self, stream: Tensor, fixed: int) -> int:
        """In the first step, the blocks choose what to save before the head has run."""
        tokens, width = stream.shape[:-1].numel(), stream.shape[-1]
        rows = stream.new_empty((), dtype=_product_dtype(stream)).expand(tokens, width)
        if _slabs.suits_the_layer(self._layer, rows):
            return _slabs.cost(rows, self._layer.weight).peak
        words, size = self._layer.out_features, self._settings.chunk_tokens
        if size == "auto":
            logits = least_entries(stream.device.type, words)
        else:
            logits = words * (size * stream.shape[:-2].numel() if size else tokens)
        inputs_gradient = 4 * rows.numel()
        return fixed + inputs_gradient + _EAGER_BYTES_PER_LOGIT * min(logits, tokens * words)

    def eager_bytes(self, tokens: int) -> int:
        """That we spare this step."""
        return _EAGER_BYTES_PER_LOGIT * tokens * self._layer.out_features if self.is_active else 0

    def _why_not(self, call: Arguments) -> str:
        if self._settings.keep_logits:
            return "keep_logits=True"
        if call["labels"] is None:
            return "the call has no labels"
        if call["return_dict"] is False or not self._model.config.return_dict:
            return "the call returns a tuple"
        return _why_not(self._layer)

    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._forward
        forward, call = self._forward.original(), Arguments(self._model, args, kwargs)
        if call.is_shorter_than(self._settings.min_sequence):
            return forward(*args, **kwargs)
        call.drop_unasked_cache()
        if reason := self._why_not(call):
            self._notes.add(NAME, f"runs as before where {reason}")
        if reason or self._is_left_alone:
            return forward(*call.args, **call.kwargs)
        layer, is_expected, self._spares_logits = self._layer, self._spares_logits, False
        # This takes the place of the layer's hooks too. They run when the loss is taken.
        defer = functools.partial(self._defer, layer)
        with shadow(layer, "_compiled_call_impl", defer), shadow(self, "is_active", is_expected):
            output = forward(*call.args, **call.kwargs)
        if not isinstance(output, ModelOutput):
            return made_real(output)
        logits = output.get("logits")
        if isinstance(logits, Logits) and logits.computed is None and next(iter(output)) == "loss":
            output = without_logits(output)
        for name in [name for name, value in output.items() if isinstance(value, Deferred)]:
            output[name] = output[name].value()
        return output

    def _defer(self, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            return layer._call_impl(*args, **kwargs)
        (hidden,), self._spares_logits = args, True
        device = hidden.device.type
        mode = has_gradient, is_autocast, autocast_dtype = _mode(device)

        def whole() -> Tensor:
            self._spares_logits, self.cost = False, None
            self._notes.add(NAME, "full logits, as the model does more with them than a cross-entropy")
            with torch.set_grad_enabled(has_gradient), torch.autocast(device, autocast_dtype, is_autocast):
                return layer._call_impl(hidden)

        def loss(logits: Logits, *rest: Any) -> Any:
            if _mode(device) != mode:
                return NotImplemented
            # Nothing else may stand between the layer's weight and its result.
            is_bare = "forward" not in vars(layer)
            run = functools.partial(self._run_loss, layer, layer.forward, is_bare, logits, *rest)
            with shadow(layer, "forward", run):
                return layer._call_impl(hidden)

        like = torch.empty(
            *hidden.shape[:-1], layer.out_features, dtype=_product_dtype(hidden), device="meta"
        )
        return Logits.of_a_head(like, hidden.device, whole, loss)

    def _run_loss(
        self, layer: Any, forward: Any, is_bare: bool, logits: Logits, args: Any, kwargs: Any, hidden: Tensor
    ) -> Tensor:
        """Inside the layer's hooks, where its weight is whole."""
        changes, tokens = logits.changes, hidden.shape[:-1].numel()
        try:
            rows = hidden.flatten(0, -2).to(_product_dtype(hidden))
            if is_bare and _slabs.suits(layer, rows, logits, changes, args, kwargs):
                loss = _slabs.cross_entropy(self._slab_kernels, layer, rows, changes, args[0], kwargs)
                self.cost = _slabs.cost(rows, layer.weight)
            else:
                del rows
                loss = self._compiled(tokens, *unbound(forward), hidden, changes, args, kwargs)
                self.cost = self._compiled.cost
                if not self.cost and loss.requires_grad:
                    self._leave_alone(UNPLANNED)
            return loss
        except CompileError as error:
            cause = cause_of(error)
        loss = _loss(*unbound(forward), hidden, changes, args, kwargs)
        self._leave_alone(f"it cannot be compiled ({cause})")
        return loss

    def _leave_alone(self, reason: str) -> None:
        self._is_left_alone, self.cost = True, None
        self._notes.warn(NAME, f"runs as before: {reason}")
