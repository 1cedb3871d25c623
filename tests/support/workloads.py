"""Models, called as their users call them, and the peak of a training step under Inductor.

They are small on the CPU. On CUDA they have the widths of a 1B model, in bf16.
"""

import gc
from dataclasses import dataclass

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F
from peak import peak_bytes
from torch import nn

import compat
from compat.long_context import plans
from compat.long_context.plan import recorded


@dataclass(frozen=True)
class Scale:
    device: torch.device
    dtype: torch.dtype
    tokens: int
    width: int
    heads: int
    vocabulary: int
    layers: int = 2

    @classmethod
    def on(cls, device):
        if device.type == "cuda":
            return cls(device, torch.bfloat16, tokens=8192, width=2048, heads=16, vocabulary=32000)
        return cls(device, torch.float32, tokens=4096, width=128, heads=2, vocabulary=1024)


def skip_unless_whole_models_compile():
    if compat.torch_matches("<2.7") and not pytest.importorskip("transformers").__version__.startswith("4."):
        pytest.skip(
            "stock torch 2.6 raises when it compiles a whole model of transformers 5", allow_module_level=True
        )


def hugging_face(scale, family, kind="CausalLM", attention="sdpa", dtype=None, **changes):
    transformers = pytest.importorskip("transformers")
    skip_unless_whole_models_compile()
    sizes = {
        "vocab_size": scale.vocabulary,
        "hidden_size": scale.width,
        "intermediate_size": 4 * scale.width,
        "num_hidden_layers": scale.layers,
        "num_attention_heads": scale.heads,
        "head_dim": scale.width // scale.heads,
        "max_position_embeddings": 2 * scale.tokens,
        "use_cache": False,
    }
    if kind == "CausalLM":
        sizes["num_key_value_heads"] = scale.heads // 2
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    return auto.from_config(config, attn_implementation=attention, dtype=dtype or scale.dtype).train()


def padded_batch(scale, rows=1, tokens=None):
    ids = torch.randint(scale.vocabulary, (rows, tokens or scale.tokens))
    mask = torch.ones_like(ids)
    mask[-1, -100:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def ordinary_call(model, batch):
    compiled = torch.compile(model)
    return model, lambda: compiled(**batch).loss


def padded(scale):
    return ordinary_call(hugging_face(scale, "llama"), padded_batch(scale))


def second_length(scale):
    """Dynamic shapes, two rows, and a length that attention must pad its mask for."""
    model = hugging_face(scale, "qwen3")
    batch = padded_batch(scale, rows=2, tokens=scale.tokens + 5)
    for tensor in batch.values():
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return ordinary_call(model, batch)


def packed(scale):
    ids = torch.randint(scale.vocabulary, (1, scale.tokens))
    positions = torch.arange(scale.tokens)[None] % 1000
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.clone()}
    return ordinary_call(hugging_face(scale, "qwen2"), batch)


def windows(scale):
    """Two masks, and soft-capped logits of a tied head."""
    kinds = ["sliding_attention", "full_attention"]
    model = hugging_face(
        scale, "gemma3_text", layer_types=kinds, sliding_window=512, final_logit_softcapping=30.0
    )
    return ordinary_call(model, padded_batch(scale))


def autocast(scale):
    model, loss = ordinary_call(hugging_face(scale, "llama", dtype=torch.float32), padded_batch(scale))
    return model, torch.autocast(scale.device.type, torch.bfloat16)(loss)


def half_precision(scale):
    model = hugging_face(scale, "llama", dtype=torch.bfloat16, vocab_size=4 * scale.vocabulary)
    return ordinary_call(model, padded_batch(scale))


def written_out_attention(scale):
    """At a length whose rows Inductor pads on a GPU."""
    model = hugging_face(scale, "llama", attention="eager")
    return ordinary_call(model, padded_batch(scale, tokens=scale.tokens + 1))


def loss_outside(scale):
    model, batch = hugging_face(scale, "gpt_neox"), padded_batch(scale)
    compiled, labels = torch.compile(model), batch.pop("labels")
    return model, lambda: F.cross_entropy(compiled(**batch).logits[0].float(), labels[0])


def hidden_states(scale):
    return ordinary_call(hugging_face(scale, "llama"), padded_batch(scale) | {"output_hidden_states": True})


def encoder(scale):
    return ordinary_call(hugging_face(scale, "bert", "MaskedLM"), padded_batch(scale))


def trained_bias(scale):
    """T5 adds a learned bias to its scores, and has a second, short sequence."""
    sizes = {"d_ff": 4 * scale.width, "d_kv": scale.width // scale.heads, "num_decoder_layers": 1}
    model = hugging_face(scale, "t5", "Seq2SeqLM", None, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    batch = padded_batch(scale)
    return ordinary_call(model, batch | {"labels": batch["input_ids"][:, :128].clone()})


def vision(scale):
    with torch.device("cpu"):  # the simulated device cannot run its initializer
        model = hugging_face(scale, "vit", "ImageClassification", image_size=256, patch_size=4, num_labels=10)
    model.to(scale.device)
    model.config.problem_type = (
        "single_label_classification"  # or the first call sets it, and the second recompiles
    )
    images = torch.randn(2, 3, 256, 256, dtype=scale.dtype)
    return ordinary_call(model, {"pixel_values": images, "labels": torch.zeros(2, dtype=torch.long)})


def experts(scale):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": scale.width}
    return ordinary_call(hugging_face(scale, "qwen3_moe", dtype=torch.bfloat16, **sizes), padded_batch(scale))


def lora(scale):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, target_modules="all-linear")
    return ordinary_call(peft.get_peft_model(hugging_face(scale, "llama"), config), padded_batch(scale))


def causal_only():
    """An attention for which transformers makes no mask. It is causal by itself, as FlashAttention is."""
    transformers = pytest.importorskip("transformers")
    transformers.AttentionInterface.register("causal_only", transformers.AttentionInterface()["sdpa"])
    return "causal_only"


def each_block(scale, mask=None):
    model = hugging_face(scale, "llama", attention=causal_only(), num_hidden_layers=6)
    model.model.embed_tokens.requires_grad_(False)  # the simulated device cannot run its eager backward
    model.enable_input_require_grads()
    for block in model.model.layers:
        block.compile()
    batch = padded_batch(scale) | {"attention_mask": mask}
    return model, lambda: model(**batch).loss


def each_block_with_a_mask(scale):
    return each_block(scale, torch.ones(1, 1, scale.tokens, scale.tokens, dtype=torch.bool).tril())


def large_batch(scale, bias=True):
    layers = [part for _ in range(3) for part in (nn.Linear(scale.width, scale.width, bias), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(scale.width, 1, bias)).to(scale.dtype)
    x = torch.randn(scale.tokens, 4, scale.width, dtype=scale.dtype)
    return model, torch.compile(lambda: model(x).square().mean())


def large_batch_without_biases(scale):
    return large_batch(scale, bias=False)


def head_alone(scale):
    head = nn.Linear(scale.width, scale.vocabulary, bias=False, dtype=scale.dtype)
    x = torch.randn(1, scale.tokens, scale.width, dtype=scale.dtype)
    labels = torch.randint(scale.vocabulary, (scale.tokens - 1,))
    return head, torch.compile(lambda: F.cross_entropy(head(x)[:, :-1].flatten(0, 1).float(), labels))


WORKLOADS = [
    padded,
    second_length,
    packed,
    windows,
    autocast,
    half_precision,
    written_out_attention,
    loss_outside,
    hidden_states,
    encoder,
    trained_bias,
    vision,
    experts,
    lora,
    each_block,
    each_block_with_a_mask,
    large_batch,
    large_batch_without_biases,
    head_alone,
]
# No one graph is the whole step, so no plan predicts its peak.
SEVERAL_PARTS = [loss_outside, hidden_states, each_block, each_block_with_a_mask]
# On some devices their peak is a head, written-out attention or dropout, which recomputing does not lower.
NO_GAIN = [written_out_attention, encoder, trained_bias, vision, lora, head_alone]
NO_GAIN += [large_batch, large_batch_without_biases]


def measure(workload, scale):
    """The peak of one step with the patches that are on, and the plans that compiling it made."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with scale.device:
        model, loss = workload(scale)
    recorded.clear()
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),  # a cached graph has no plan
        torch._inductor.config.patch({"cpp.simdlen": 1}),  # the same buffers, and much less C++ to compile
    ):
        loss().backward()
    model.zero_grad()
    gc.collect()
    return peak_bytes(lambda: loss().backward(), scale.device), plans()


def check_no_harm(workload, device):
    """Returns the ratio to stock's peak, and the plans."""
    scale = Scale.on(device)
    stock, _ = measure(workload, scale)
    compat.apply_all()
    patched, made = measure(workload, scale)
    predicted = made[-1].predicted_peak
    print(f"{workload.__name__}: {stock / 2**20:.0f} MiB stock, {patched / 2**20:.0f} patched; {made[-1]}")
    assert made[0].sequence >= scale.tokens // 2
    assert patched <= 1.02 * stock
    if any(plan.extra_flops for plan in made):
        assert patched <= 0.95 * stock
    if workload not in NO_GAIN:
        assert patched <= 0.85 * stock
    # There transformers reads the experts' addresses, which breaks the graph.
    is_broken_up = workload is experts and device.type == "cpu" and compat.torch_matches("<2.11")
    if workload not in SEVERAL_PARTS and not is_broken_up:
        assert predicted == pytest.approx(patched, rel=0.15)
    return patched / stock, made


def quick_and_slow(*quick):
    """All workloads as parameters, of which the others run only with --slow."""
    return [pytest.param(w, marks=() if w in quick else pytest.mark.slow, id=w.__name__) for w in WORKLOADS]
