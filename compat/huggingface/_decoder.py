"""One training step of the stack of blocks."""

import contextlib
import functools
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache

from compat._shadow import shadow
from compat.huggingface import _offload
from compat.huggingface._arguments import Arguments
from compat.huggingface._attention.interfaces import deferring_masks
from compat.huggingface._blocks import Kind, size_key
from compat.huggingface._budget import Step, Way
from compat.huggingface._deferred import Deferred, made_real
from compat.huggingface._forwards import Forward
from compat.huggingface._head import Head
from compat.huggingface._notes import Notes
from compat.huggingface._settings import Settings
from compat.huggingface._structure import Structure, why_not_compiled
from compat.long_context.plan import format_bytes

STEP = "the step"
_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")


def _gradient_bytes(module: nn.Module) -> int:
    """On this rank."""
    shards = (getattr(each, "_local_tensor", each) for each in module.parameters() if each.requires_grad)
    return sum(each.numel() * each.element_size() for each in shards)


def _stream_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    first = args[0] if args else kwargs.get("hidden_states")
    return first if isinstance(first, Tensor) and first.ndim > 2 else None


def _is_dense_mask(value: Any, stream: Tensor) -> bool:
    if not isinstance(value, Tensor) or (isinstance(value, Deferred) and value.computed is None):
        return False
    return value.ndim == 4 and value.shape[2] == value.shape[3] == stream.shape[1]


def _without_cache(block: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """As transformers calls a block that it checkpoints, whose second run would write to the cache again."""
    names = () if getattr(block, "_can_checkpoint_with_cache", False) else _CACHE_NAMES
    dropped: dict[str, Any] = {name: None for name in names if name in kwargs}
    return kwargs | dropped | ({"use_cache": False} if kwargs.get("use_cache") else {})


class Decoder:
    def __init__(self, structure: Structure, head: Head, settings: Settings, notes: Notes) -> None:
        self._structure, self._head, self._settings, self._notes = structure, head, settings, notes
        self._module, self.blocks = structure.decoder, structure.blocks
        self.kinds: dict[nn.Module, Kind] = self._sort([*self.blocks, *structure.norms])
        # Of the latest step.
        self.ways = [Way.SAVE] * len(self.blocks)
        self.predicted_peak, self.offloads, self._is_in_torchs_checkpoints = 0, False, False
        self._decided_for: tuple[int, int] | None = None
        # While the step runs: the blocks whose checkpointing we have switched off.
        self._checkpointed: set[nn.Module] = set()

        self._forward = Forward(self._module, self._run_step)
        self._parts = {each: Forward(each, functools.partial(self._run_part, each)) for each in self.kinds}
        self._callers = {
            each: Forward(each, functools.partial(self._run_caller, each)) for each in structure.callers
        }
        self.forwards = [self._forward, *self._parts.values(), *self._callers.values()]

    @property
    def leaves_all_blocks_alone(self) -> bool:
        return all(self.kinds[block].is_left_alone for block in self.blocks)

    def _sort(self, modules: list[nn.Module]) -> dict[nn.Module, Kind]:
        kinds: dict[Any, Kind] = {}
        names = Counter[str]()
        for module in modules:
            if size_key(module) not in kinds:
                names[name := type(module).__name__] += 1
                name += f"_{names[name]}" * (names[name] > 1)
                attention = self._module.config._attn_implementation
                kind = kinds[size_key(module)] = Kind(name, self._settings, self._notes, attention)
                if module in self.blocks and (reason := why_not_compiled(module, self._module)):
                    kind.leave_alone(reason)
        return {module: kinds[size_key(module)] for module in modules}

    def _run_caller(self, caller: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with deferring_masks(functools.partial(self._notes.add, STEP)):
            return self._callers[caller].original()(*args, **kwargs)

    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Arguments(self._module, args, kwargs)
        if self.leaves_all_blocks_alone or call.is_shorter_than(self._settings.min_sequence):
            return self._forward.original()(*args, **kwargs)
        call.drop_unasked_cache()
        if getattr(mask := call["attention_mask"], "ndim", 0) == 4 and not isinstance(mask, Deferred):
            self._notes.add(STEP, "a dense mask, as the batch has one")
        if (attention := self._module.config._attn_implementation) == "eager":
            self._notes.add(STEP, "a dense mask and dense scores, as the model's attention is 'eager'")
        elif attention != "sdpa":
            self._notes.add(STEP, f"attention stays {attention!r}")
        self._decided_for = None
        for forward in self._parts.values():
            forward.put_back()
        wrappers = (each for each in self._module.modules() if "_checkpoint_wrapped_module" in each._modules)
        if any(each._checkpoint_wrapped_module in self.kinds for each in wrappers):
            self._is_in_torchs_checkpoints = True
            self._notes.warn(STEP, "torch's checkpoint wrapper runs each block twice; it is faster without")
        checkpointed = {each for each in self.blocks if getattr(each, "gradient_checkpointing", False)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(shadow(self, "_checkpointed", checkpointed))
            for block in checkpointed:
                stack.enter_context(shadow(block, "gradient_checkpointing", False))
            stack.enter_context(deferring_masks(functools.partial(self._notes.add, STEP)))
            return self._forward.original()(*call.args, **call.kwargs)

    def _run_part(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if module in self._checkpointed:
            kwargs = _without_cache(module, kwargs)
        kind, stream, forward = self.kinds[module], _stream_of(args, kwargs), self._parts[module].original()
        as_before = functools.partial(self._run_as_before, module, args, kwargs)
        if kind.is_left_alone or stream is None or stream.shape[-2] < self._settings.min_sequence:
            return as_before()
        inputs = tree_leaves((args, kwargs))
        if any(isinstance(each, Cache) for each in inputs):
            self._notes.warn(kind.name, "runs as before in calls that pass a cache or use_cache=True")
            return as_before()
        if any(_is_dense_mask(each, stream) for each in inputs):
            self._notes.add(kind.name, "is given a dense mask")
        way = self._way_of(module, stream) if module in self.blocks else Way.SAVE
        if way is Way.AS_BEFORE:
            return as_before()
        with contextlib.ExitStack() as stack:
            stack.enter_context(shadow(module, "gradient_checkpointing", False))
            if self.offloads and module in self.blocks:
                shared = [each for each in inputs if not isinstance(each, Deferred)]
                stack.enter_context(_offload.offloading(module, stream, shared))
            return kind.run(way, stream.shape[:-1].numel(), forward, (args, kwargs), as_before)

    def _run_as_before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self._parts[module].original()
        args, kwargs = made_real((args, kwargs))
        if module not in self._checkpointed:
            return forward(*args, **kwargs)

        def once(*args: Any) -> Any:
            # The backward calls this too, when the flag is on again.
            with shadow(module, "gradient_checkpointing", False):
                return forward(*args, **kwargs)

        return module._gradient_checkpointing_func(once, *args)

    def _way_of(self, block: nn.Module, stream: Tensor) -> Way:
        index = self.blocks.index(block)
        graphs = sum(kind.graphs for kind in set(self.kinds.values()))
        # Each new graph tells more. A checkpoint's second run must go the way of its first.
        if torch._C._current_graph_task_id() == -1 and self._decided_for != (stream.numel(), graphs):
            self._decided_for = stream.numel(), graphs
            is_asked = self._settings.offload or any(
                map(_offload.is_asked_of_transformers, self._checkpointed)
            )
            self.offloads = is_asked and not stream.is_cpu
            step = self._predict(stream)
            self.ways = self._decide(step, index, stream.shape[:-1].numel())
            self.predicted_peak = step.peak(self.ways)
        return self.ways[index]

    def _predict(self, stream: Tensor) -> Step:
        tokens = stream.shape[:-1].numel()
        gradients, of_head, others = self._structure.gradients(_gradient_bytes)
        needs = [
            self.kinds[block].needs(tokens, size, block in self._checkpointed)
            for block, size in zip(self.blocks, gradients, strict=True)
        ]
        return Step(needs, gradients, stream.nbytes, self._head.peak(stream), of_head, others, self.offloads)

    def _decide(self, step: Step, start: int, tokens: int) -> list[Way]:
        settings, kinds = self._settings, [self.kinds[block] for block in self.blocks]
        way = Way.RECOMPUTE if settings.recompute_attention else Way.SAVE
        ways = self.ways[:start] + [Way.AS_BEFORE if kind.is_left_alone else way for kind in kinds[start:]]
        if self._is_in_torchs_checkpoints:  # they hold nothing, and each second run must be like its first
            if settings.peak_memory is not None:
                self._notes.warn(STEP, "peak_memory has no effect under torch's checkpoint wrapper")
            return ways
        is_known = all(kind.costs or kind.is_left_alone for kind in kinds)
        if (limit := settings.peak_memory) is not None:
            is_known = is_known and self._head.is_known
            if settings.recompute_attention is None:
                ways = step.within(limit if is_known else 0, ways, start)
            if is_known and step.peak(ways) > limit:
                self._notes.warn(
                    STEP, f"some batches are predicted to exceed peak_memory={format_bytes(limit)}"
                )
            if any(kind.is_left_alone for kind in kinds) or not self._head.is_active:
                self._notes.warn(STEP, "peak_memory does not count the parts that run as before")
        elif self._checkpointed and settings.recompute_attention is None and not self.offloads:
            ways = self._no_higher_than_checkpointing(step, ways, start, tokens)
        return ways

    def _no_higher_than_checkpointing(
        self, step: Step, ways: list[Way], start: int, tokens: int
    ) -> list[Way]:
        """Saving attention spends what the head no longer needs. Another's head needs as much as it did."""
        as_before = [Way.AS_BEFORE] * len(ways)
        at_the_head = len(ways) * step.stream + self._head.eager_bytes(tokens)
        limit = max(at_the_head, step.peak(as_before, accumulating=True))
        ways = step.within(limit if self._head.is_active else 0, ways, start, accumulating=True)
        # With attention recomputed, only a graph break or a custom op makes a block hold much.
        holds_more = any(needs[Way.RECOMPUTE].held > step.stream // 8 for needs in step.needs)
        if holds_more and step.peak(ways, accumulating=True) > limit:
            self._notes.warn(STEP, "checkpointing stays on for batches that would peak higher without it")
            return ways[:start] + as_before[start:]
        if Way.RECOMPUTE in ways:
            self._notes.add(
                STEP,
                "attention is recomputed so as to peak no higher than checkpointing; "
                "recompute_attention=False is faster",
            )
        return ways
