"""The ways to save memory that the long-context benchmark compares, and the models it runs them on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config

import compat
from examples.llama import Config, Llama

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _torch_budget() -> None:
    torch._functorch.config.activation_memory_budget = 0.1


def _deepspeed_splice() -> None:
    from deepspeed.compile.passes.long_context_checkpointing import register_long_context_checkpointing

    register_long_context_checkpointing()


def _min_cut(**options: Any) -> Callable[[], object]:
    return lambda: compat.apply("min_cut", strict=True, min_sequence=1, **options)


BASELINE = "per-layer checkpointing"
# Name -> (the model's checkpointing, what to set up before compiling).
CONTENDERS: dict[str, tuple[str, Callable[[], object]]] = {
    "stock": ("", lambda: None),
    "activation_memory_budget=0.1": ("", _torch_budget),
    BASELINE: ("layer", lambda: None),
    "selective checkpointing": ("selective", lambda: None),
    "DeepSpeed's splice": ("", _deepspeed_splice),
    "min_cut": ("", _min_cut()),
    "min_cut, chunks": ("", _min_cut(chunk_tokens="auto")),
    "min_cut, chunks, attention": ("", _min_cut(chunk_tokens="auto", recompute_attention=True)),
}
_FAMILIES = ("llama", "qwen3", "gpt_neox", "gpt2")
MODELS = ("reference", *_FAMILIES, *(f"{family}+mask" for family in _FAMILIES))


def contender(name: str) -> tuple[str, Callable[[], object]]:
    if name.startswith("peak_memory="):
        return "", _min_cut(peak_memory=name.partition("=")[2])
    return CONTENDERS[name]


class _HuggingFace(torch.nn.Module):
    """An unmodified decoder of the reference model's size, called as a training loop would call it."""

    def __init__(self, family: str, size: Config, dense_mask: bool) -> None:
        import transformers
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        super().__init__()
        # transformers builds no mask for a name that it has no mask function for.
        transformers.AttentionInterface.register("causal_only", sdpa_attention_forward)
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=size.vocabulary,
            hidden_size=size.hidden,
            intermediate_size=size.feed_forward,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            num_key_value_heads=size.kv_heads,
            head_dim=size.hidden // size.heads,
            max_position_embeddings=size.sequence,
            use_cache=False,
            # So that gradients can be compared with eager's.
            **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        )
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa" if dense_mask else "causal_only"
        ).train()
        self.model.loss_type = "ForCausalLM"  # GPT-2 lacks it, and the warning about that breaks the graph
        if size.checkpointing:
            # The layers set a context variable, which Dynamo refuses inside a checkpoint.
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
            self.model.disable_input_require_grads()  # its hook breaks the graph, and no layer is frozen

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=labels).loss


def build_model(name: str, sequence: int, checkpointing: str) -> torch.nn.Module:
    size = dataclasses.replace(Config(), sequence=sequence, checkpointing=checkpointing)
    return (
        Llama(size)
        if name == "reference"
        else _HuggingFace(name.removesuffix("+mask"), size, "+mask" in name)
    )
