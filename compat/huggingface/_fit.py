"""Will it fit? Project a training step from a model's config, with no weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode

from compat.huggingface import _edits, _step, _structure
from compat.huggingface._blocks.kind import size_key
from compat.huggingface._head import slabs
from compat.huggingface._notes import Notes
from compat.huggingface._plan import Batch, Costs, HeadCosts, Need, Way
from compat.long_context._projection import project
from compat.long_context.plan import format_bytes

_PLANS = {
    "default": (Way.SAVE, False),
    "recompute_attention=True": (Way.RECOMPUTE, False),
    "offload=True": (Way.SAVE, True),
}
_ADAMS_MOMENTS = 2


@dataclass(frozen=True)
class Fit:
    """In bytes, on one device that holds the whole model."""

    setting: str
    weights: int
    optimizer: int
    # For each plan: a step's peak with its gradients, and that of a step that adds to existing ones.
    plans: dict[str, dict[str, int]]

    def __str__(self) -> str:
        lines = [
            self.setting,
            f"Weights {format_bytes(self.weights)}, AdamW's state {format_bytes(self.optimizer)}",
        ]
        table: list[tuple[str, ...]] = [("", "Step", "In all", "In all, accumulating")]
        table += [(name, *map(format_bytes, sizes.values())) for name, sizes in self.plans.items()]
        return "\n".join(lines + ["{:<26}{:>10}{:>12}{:>22}".format(*row) for row in table])


class _HeadWithLoss(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layer(hidden).float().flatten(0, 1), labels.flatten())


class _Seen(Exception):
    """Stops the model once a block of each size has been called."""


def _calls(structure: _structure.Structure, ids: torch.Tensor) -> dict[Any, tuple[Any, ...]]:
    calls: dict[Any, tuple[Any, ...]] = {}

    def note(block: nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(size_key(block), (block, args, kwargs))
        if len(calls) == len(set(map(size_key, structure.blocks))):
            raise _Seen

    _edits.apply()
    configs = [level.config for level in structure.levels]
    step = _step.Step(structure.decoder, configs, Notes(set()), saves_memory=True, is_projected=True)
    with contextlib.ExitStack() as stack, contextlib.suppress(_Seen), _step.running(step):
        for block in structure.blocks:
            stack.callback(block.register_forward_pre_hook(note, with_kwargs=True).remove)
        structure.model(input_ids=ids, use_cache=False)
    return calls


def _needs(block: nn.Module, args: Any, kwargs: Any) -> Iterator[tuple[Way, Need]]:
    for way in (Way.SAVE, Way.RECOMPUTE):
        plan = project(
            block, args, kwargs, min_sequence=1, chunk_tokens="auto", recompute_attention=way is Way.RECOMPUTE
        )
        yield way, Need(sum(plan.saved.values()), plan.predicted_peak)


def _head_peak(layer: Any, hidden: torch.Tensor, labels: torch.Tensor) -> int:
    rows = hidden.flatten(0, 1)
    if slabs.saves_memory(rows, layer.weight):
        return slabs.cost(rows, layer.weight).plan.predicted_peak
    return project(_HeadWithLoss(layer), (hidden, labels), min_sequence=1, chunk_tokens="auto").predicted_peak


def _bytes(weight: nn.Parameter) -> int:
    return weight.numel() * weight.element_size()


def _load_config(name: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ValueError(f"cannot read the config of {name}: {error}") from None


def fit(name: str, tokens: int, batch: int, dtype: str) -> Fit:
    if min(tokens, batch) < 1:
        raise ValueError(f"the length and the batch size must be positive, not {tokens} and {batch}")
    config, device = _load_config(name), "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).train()
    structure, weights = _structure.find(model), sum(map(_bytes, model.parameters()))
    if not structure.blocks:
        raise ValueError(f"cannot project {name}: it has no blocks")
    for block in structure.blocks:
        if _structure.is_recurrent(block, structure.decoder):
            raise ValueError(f"cannot project {type(block).__name__} of {name}: it is recurrent")
    head = model.get_output_embeddings()
    gradients = structure.gradients(_bytes)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update(
                    {key: _fake(each, device) for key, each in tensors.items() if each is not None}
                )
        ids = torch.zeros(batch, tokens, dtype=torch.long, device=device)
        calls = _calls(structure, ids)
        by_size = {key: dict(_needs(*call)) for key, call in calls.items()}
        hidden = torch.empty(batch, tokens, head.in_features, dtype=head.weight.dtype, device=device)
        head_peak = _head_peak(head, hidden.requires_grad_(), ids)
    needs, plans = [by_size[size_key(block)] for block in structure.blocks], {}
    fixed = weights * (1 + _ADAMS_MOMENTS)
    for plan, (way, offloads) in _PLANS.items():
        step = Batch(batch * tokens, hidden.nbytes, offloads, [None] * len(needs), 0, gradients, False)
        costs = Costs(step, needs, HeadCosts(head_peak, 0, is_known=True))
        alone, adding = (costs.peak([way] * len(needs), accumulating=each) for each in (False, True))
        plans[plan] = {"step": alone, "total": fixed + alone, "total_accumulating": fixed + weights + adding}
    setting = (
        f"{name}: {batch} x {tokens} tokens in {dtype}, projected for the kernels of the {device} device"
    )
    return Fit(setting, weights, weights * _ADAMS_MOMENTS, plans)


def _fake(tensor: torch.Tensor, device: str) -> torch.Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(fake) if isinstance(tensor, nn.Parameter) else fake
