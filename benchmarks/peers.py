"""The ways to train a Hugging Face Llama on long sequences. Each returns a function that gives the loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import compat
import compat.huggingface

Loss = Callable[[], torch.Tensor]
Contender = Callable[[Callable[[], Any], dict[str, torch.Tensor]], tuple[Any, Loss]]
_TOKENS_IN_A_CPU_TILE = 256
_ATTENTION = [
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
]


def _use_liger(*, tiles: bool) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama, tiled_mlp

    apply_liger_kernel_to_llama()
    if tiles:
        transformers.models.llama.modeling_llama.LlamaMLP = tiled_mlp.LigerTiledSwiGLUMLP


def _in_deepspeeds_tiles(model: Any, batch: dict[str, torch.Tensor]) -> Loss:
    """Liger has no kernels for the CPU."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

    inputs = {name: value for name, value in batch.items() if name != "labels"}
    labels = F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    tiles, counted = labels.shape[1] // _TOKENS_IN_A_CPU_TILE, int((labels >= 0).sum())
    for mlp in (layer.mlp for layer in model.model.layers):
        whole = type(mlp).forward
        mlp.forward = lambda x, mlp=mlp, whole=whole: TiledMLP.apply(
            whole, mlp, x, tiles, [*mlp.parameters()]
        )

    def of_tile(head: torch.nn.Module, hidden: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden), wanted, reduction="sum") / counted

    def loss() -> torch.Tensor:
        hidden, head = model.model(**inputs).last_hidden_state, model.lm_head
        return TiledFusedLogitsLoss.apply(of_tile, head, hidden, labels, None, tiles, [head.weight], "sum")

    return loss


def _checkpointed(
    build: Any,
    batch: Any,
    *,
    liger: bool = False,
    tiles: bool = False,
    selective: bool = False,
    offload: bool = False,
) -> tuple[Any, Loss]:
    is_cuda = batch["input_ids"].is_cuda
    if is_cuda and (liger or tiles):
        _use_liger(tiles=tiles)
    model, settings = build(), dict[str, Any](use_reentrant=False)
    if selective:
        settings["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _ATTENTION)
    model.activation_checkpointing_enable(settings, offload=offload)
    return model, _in_deepspeeds_tiles(model, batch) if tiles and not is_cuda else lambda: model(**batch).loss


def _one_graph(build: Any, batch: Any, *, set_up: Callable[[], object] = lambda: None) -> tuple[Any, Loss]:
    set_up()
    model = build()
    return model, torch.compile(lambda: model(**batch).loss)


def _use_auto_chunker() -> None:
    import torch._inductor.config

    torch._inductor.config.auto_chunker.enable = True  # type: ignore[attr-defined]


def _ours(build: Any, batch: Any, **options: Any) -> tuple[Any, Loss]:
    compat.huggingface.compile(model := build(), **options)
    return model, lambda: model(**batch).loss


PEER = "checkpointing and tiles"
ON_ANY_DEVICE: dict[str, Contender] = {
    "checkpointing": _checkpointed,
    PEER: functools.partial(_checkpointed, tiles=True),
    "selective checkpointing and tiles": functools.partial(_checkpointed, tiles=True, selective=True),
    "compat": _ours,
    "compat, recompute_attention": functools.partial(_ours, recompute_attention=True),
}
# At the size for a GPU these need several times its memory.
ON_THE_CPU: dict[str, Contender] = {
    "torch.compile": _one_graph,
    "torch.compile, auto_chunker": functools.partial(_one_graph, set_up=_use_auto_chunker),
}
ON_CUDA: dict[str, Contender] = {
    "checkpointing and Liger": functools.partial(_checkpointed, liger=True),
    "checkpointing and tiles, offload": functools.partial(_checkpointed, tiles=True, offload=True),
    "compat, offload": functools.partial(_ours, offload=True),
}
