"""Compile a recurrent block that cannot run in segments as a whole, with an op for each of its mixers."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compat.huggingface import _transformers
from compat.huggingface._blocks.kind import Kind
from compat.huggingface._compiled import Refused
from compat.huggingface._deferred import Deferred
from compat.huggingface._forwards import autocast_device, stream_of, under_ours
from compat.huggingface._plan import Obstacle, Way
from compat.huggingface._recurrent import op, sizing, trial
from compat.huggingface._recurrent.documents import Sequences, sequences_of
from compat.huggingface._recurrent.mixers import cache_name, has_convolution, mixers_in, without_states
from compat.huggingface._recurrent.state import CannotSplit
from compat.huggingface._recurrent.tiled_call import TiledCall
from compat.huggingface._settings import Settings
from compat.huggingface._twins import frozen


class _Mixer(NamedTuple):
    """What a trial has shown."""

    # Its result for some tokens, on the meta device.
    example: Any
    sizes: trial.Sizes
    takes_state: bool
    # The names of the parameters that get a gradient.
    trained: list[str]


def _calls_of_mixers(block: nn.Module, inputs: Any, stream: Tensor) -> list[tuple[Any, Any]]:
    """The inputs and the result of each, when the block runs on a few tokens."""
    twin = frozen(block)
    seen: dict[nn.Module, list[Any]] = {each: [] for each in mixers_in(twin)}

    def spy(mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = without_states(mixer, functools.partial(type(mixer).forward, mixer))(*args, **kwargs)
        seen[mixer].append((op.as_given(args, kwargs), result))
        return result

    for mixer in seen:
        vars(mixer)["forward"] = functools.partial(spy, mixer)
    unmasked = tree_map_only(Tensor, lambda x: None if isinstance(x, Deferred) or x.ndim == 4 else x, inputs)
    forward = functools.partial(_transformers.without_checkpointing(type(twin).forward), twin)
    trial.rehearse(TiledCall(forward, unmasked, stream, None), stream, trial.padding_mask(inputs[1]))
    if any(len(calls) != 1 for calls in seen.values()):
        raise CannotSplit("it does not call each mixer once")
    return [calls[0] for calls in seen.values()]


def _try(mixer: nn.Module, inputs: Any, result: Any) -> _Mixer:
    hidden = stream_of(*inputs)
    if hidden is None:
        raise CannotSplit("its mixer takes no hidden states")
    # Stand-ins, so that no hook on a weight sees the trial.
    weights = {id(each): each.detach().requires_grad_() for each in mixer.parameters() if each.requires_grad}
    call, state = op.tiled(mixer, inputs, hidden, weights), None
    if cache_name(mixer) and has_convolution(mixer):
        with contextlib.suppress(Refused), trial.refusing():
            state = trial.compare(call, hidden, None)
    used = trial.leaves(call, hidden)
    trained = [name for name, each in mixer.named_parameters() if id(weights.get(id(each))) in used]
    example = tree_map_only(Tensor, lambda each: each.to("meta"), result)
    return _Mixer(example, trial.measure(call, hidden, state or 0), state is not None, trained)


class HybridKind(Kind):
    def __init__(self, name: str, settings: Settings, count: int, depth: int) -> None:
        super().__init__(name, settings, depth)
        self._chunk_tokens, self._count = settings.chunk_tokens, count
        self._trials: dict[tuple[Any, ...], list[_Mixer]] = {}
        # Of the latest call. None if a mixer ran whole.
        self.tile_tokens: int | None = None

    def is_too_short(self, stream: Tensor) -> bool:
        return sizing.is_too_short(stream, self._chunk_tokens)

    def obstacle(self, module: nn.Module, stream: Tensor) -> Obstacle | None:
        parts = [part for mixer in mixers_in(module) for part in mixer.modules()]
        if not all(_transformers.runs_its_class(each, under_ours(each), stream.device) for each in parts):
            return Obstacle("its mixer runs other code, which would see one segment at a time")
        if not all(
            type(each) in (Tensor, nn.Parameter) for each in module.parameters() if each.requires_grad
        ):
            return Obstacle("it is recurrent, and trains a subclass of Tensor")
        return super().obstacle(module, stream)

    def _tried(self, block: nn.Module, inputs: Any, stream: Tensor) -> list[_Mixer]:
        device = autocast_device(stream)
        key = (
            *inputs[1],
            *map(type, tree_leaves(inputs)),
            stream.dtype,
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            *((each.requires_grad, each.dtype) for each in block.parameters()),
            *map(_transformers.adapters_in_use, block.modules()),
        )
        if key not in self._trials:
            with trial.refusing(), trial.leaving_no_trace(block, stream), _transformers.recording(()):
                calls = zip(mixers_in(block), _calls_of_mixers(block, inputs, stream), strict=True)
                self._trials[key] = [_try(mixer, *call) for mixer, call in calls]
        return self._trials[key]

    def _costs(self, mixer: nn.Module, tried: _Mixer, stream: Tensor) -> op.Costs:
        gradients = [mixer.get_parameter(name).nbytes for name in tried.trained]
        work = sizing.Work(tried.sizes, len(stream), gradients, stream.device.type, self._count)
        segments, most_tokens = 1, 0
        if tried.takes_state and self._chunk_tokens == "auto":
            # Each count has a graph of its own.
            segments = 2 ** (work.segments(stream.shape[:2].numel()).bit_length() - 1)
        elif tried.takes_state:
            most_tokens = (self._chunk_tokens or 0) * len(stream)
        layers = (each for each in mixer.modules() if isinstance(each, nn.Linear))
        flops = sum(2 * each.in_features * each.out_features for each in layers)
        results = [each for each in tree_leaves(tried.example) if each is not None]
        per_token, fixed, _ = tried.sizes
        return op.Costs(int(per_token), fixed, segments, most_tokens, flops, flops > 0 and len(results) == 1)

    def run(
        self,
        way: Way,
        module: nn.Module,
        forward: Any,
        inputs: Any,
        stream: Tensor,
        *rest: Any,
        documents: Sequences | None = None,
        **options: Any,
    ) -> Any:
        sequences, tokens = sequences_of(stream, inputs[1], documents), stream.shape[:2].numel()
        stand_ins, calls, longest = {}, [], []
        for mixer, tried in zip(mixers_in(module), self._tried(module, inputs, stream), strict=True):
            costs = self._costs(mixer, tried, stream)
            tiling = sequences.cut(costs.most_tokens or -(-tokens // costs.segments), stream.device)
            trained = list(map(mixer.get_parameter, tried.trained))
            calls.append(op.MixerCall(mixer, trained, tiling, way is Way.SAVE and costs.is_like_attention))
            stand_ins[mixer] = op.stand_in(calls[-1], tried.example, costs)
            longest.append(max(tile.tokens for tile in tiling.tiles) if tried.takes_state else 0)
        self.tile_tokens = max(longest) if all(longest) else None
        result = super().run(way, module, forward, inputs, stream, *rest, stand_ins=stand_ins, **options)
        # A hook on saved tensors may keep a copy of each key, and drop the key itself.
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and each.grad_fn:
                each.grad_fn.metadata["compat_mixers"] = calls  # type: ignore[index]
        return result
