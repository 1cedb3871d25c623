"""Run a recurrent block in segments, each under a checkpoint, with its own kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compat.huggingface import _foreign, _transformers
from compat.huggingface._blocks import floor
from compat.huggingface._compiled import Refused, cause_of
from compat.huggingface._forwards import unbound, under_ours
from compat.huggingface._plan import Batch, Need, Obstacle, Way
from compat.huggingface._recurrent import trial
from compat.huggingface._recurrent.documents import Sequences, cache_name
from compat.huggingface._recurrent.state import States
from compat.huggingface._recurrent.tiled_call import TiledCall
from compat.huggingface._recurrent.tiles import Span, segments_of
from compat.huggingface._settings import Settings

# The kernels of a segment that takes less memory than this are quicker than their launches.
_LEAST_BYTES = {"cpu": 2**22}
_LEAST_BYTES_ON_A_GPU = 3 * 2**29
# Each adds to the weights' gradients, in their own precision.
_MOST_SEGMENTS = 16


class _Block(NamedTuple):
    """As a call found it."""

    sizes: trial.Sizes
    rows: int
    gradients: list[int]
    device_type: str


def _functions(block: nn.Module) -> list[Any]:
    return [under_ours(each) for each in block.modules()]


def _padding_mask(kwargs: dict[str, Any]) -> Tensor | None:
    masks = (value for name, value in kwargs.items() if name.endswith("mask"))
    return next((each for each in masks if isinstance(each, Tensor) and each.ndim == 2), None)


class RecurrentKind:
    """Blocks of one class and size. It keeps what their trials have shown."""

    def __init__(self, name: str, settings: Settings, count: int) -> None:
        self.name, self._settings, self._count = name, settings, count
        self._trials: dict[tuple[Any, ...], trial.Sizes] = {}
        self._refusal: Obstacle | None = None
        # Of the latest call.
        self.tile_tokens = 0
        self._latest: _Block | None = None

    def _most_tokens(self, block: _Block, tokens: int) -> int:
        """More segments need less scratch, and more states until the backward."""
        if (asked := self._settings.chunk_tokens) != "auto":
            return min(asked * block.rows, tokens) if asked else tokens
        whole = block.sizes.per_token * tokens
        worthwhile = whole // _LEAST_BYTES.get(block.device_type, _LEAST_BYTES_ON_A_GPU)
        best = round(math.sqrt(whole / max(self._count * block.sizes.state, 1)))
        count = max(int(min(worthwhile, best, _MOST_SEGMENTS)), 1)
        # The sums of the weights' gradients are held until the last segment, which can outweigh the gain.
        return -(-tokens // count) if whole - whole / count > sum(block.gradients) else tokens

    def needs(self, batch: Batch, gradients: int) -> dict[Way, Need]:
        """It has no attention to save, so the plan's choice changes nothing."""
        if (block := self._latest) is None:
            return {}
        most, length = self._most_tokens(block, batch.tokens), max(batch.tokens // block.rows, 1)
        segments, (per_token, fixed, state) = segments_of(Span(0, length), most), block.sizes
        tile = segments[0].length * max(most // length, 1)
        held = block.rows * (len(segments) - 1) * state
        whole = Need(0, int(per_token * batch.tokens) + fixed + batch.stream + gradients)
        # A second gradient of some weight exists until it is added. The result and the input have theirs.
        scratch = int(per_token * tile) + fixed + max(block.gradients, default=0)
        peak = held + max(scratch, batch.stream) + 2 * batch.stream + gradients
        own = whole if tile >= batch.tokens else Need(held, peak)
        return dict.fromkeys([Way.SAVE, Way.RECOMPUTE, Way.SEGMENTS], own) | {Way.FLOOR: whole}

    def is_too_short(self, stream: Tensor) -> bool:
        """Its trial would take more memory than the batch, which one segment holds anyway."""
        return self._settings.chunk_tokens == "auto" and stream.shape[:2].numel() < trial.MOST_TOKENS

    def obstacle(self, block: nn.Module, _: Tensor) -> Obstacle | None:
        if cache_name(block) is None:
            return Obstacle("it is recurrent, and takes no cache by which to run it in segments")
        if _foreign.has_global_hooks() or any(_foreign.hooks_inside(block)):
            return Obstacle("it has hooks inside, which would see one segment at a time")
        if _foreign.has_function_mode() or not all(map(_transformers.is_library_code, _functions(block))):
            return Obstacle("it runs other code, which would see one segment at a time")
        return self._refusal

    def refuse(self, _: nn.Module, refusal: Refused) -> None:
        """Call this once the block's own code has run. If that raises too, the input was at fault."""
        if refusal.is_lasting:
            self._refusal = refusal.obstacle

    def measure(
        self, block: nn.Module, forward: Any, inputs: Any, stream: Tensor
    ) -> tuple[TiledCall, _Block]:
        """It raises `Refused` if the block fails its trial."""
        name = cache_name(block)
        assert name
        call = TiledCall(forward, inputs, stream, name)
        key = (*call.signature, *(unbound(each)[0] for each in _functions(block)))
        if key not in self._trials:
            try:
                self._trials[key] = trial.run(block, call, stream, _padding_mask(inputs[1]))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = f"it is recurrent, and cannot run in segments ({cause_of(error)})"
                raise Refused(Obstacle(reason)) from None
        gradients = [each.nbytes for each in block.parameters() if each.requires_grad]
        self._latest = latest = _Block(self._trials[key], len(stream), gradients, stream.device.type)
        return call, latest

    def run(
        self,
        block: nn.Module,
        forward: Any,
        inputs: Any,
        stream: Tensor,
        documents: Sequences | None,
        users: floor.Checkpoint | None,
    ) -> Any:
        """It raises `Refused` before anything has run."""
        rows, length = stream.shape[:2]
        if documents is None and _transformers.declares_documents(inputs[1], rows):
            raise Refused(Obstacle("the call has documents, but no position_ids"), is_lasting=False)
        call, latest = self.measure(block, forward, inputs, stream)
        most = self._most_tokens(latest, rows * length)
        tiling = (documents or Sequences.of_rows(rows, length)).cut(most, stream.device)
        self.tile_tokens = max(tile.tokens for tile in tiling.tiles)

        def checkpointed(function: Any, tokens: Tensor, states: States) -> Any:
            return floor.run(block, function, ((tokens, states), {}), tokens, users).result

        return call(tiling, stream, checkpointed)
