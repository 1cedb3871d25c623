"""A tiny model of any family in transformers, batches for it, and a backend that builds no kernels."""

import copy
import functools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import partitioners
from torch._inductor.decomposition import select_decomp_table
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.compiling import relative_error

VOCABULARY, WIDTH, HEADS, LAYERS, WINDOW = 300, 64, 4, 2, 40
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    WIDTH: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim dim "
    "lru_width attention_hidden_size embedding_dim input_embedding_size output_embedding_size "
    "adapter_in_dim adapter_input_size adapter_out_dim adapter_output_size hidden_size_global",
    96: "intermediate_size ffn_dim n_inner dff d_inner ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim dim_ff intermediate_size_mlp dense_intermediate_size "
    "shared_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank "
    "kv_lora_rank moe_shared_expert_intermediate_size o_lora_rank mamba_chunk_size chunk_size "
    "router_hidden_size rel_extent sliding_window_size index_pool_size",
    16: "head_dim v_head_dim global_head_dim kv_channels d_head dim_head "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim indexer_head_dim "
    "mamba_d_head mamba_d_state state_size ssm_state_size swa_head_dim",
    8: "index_topk indexer_budget index_block_size index_num_local_tokens "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads indexer_n_heads swa_num_attention_heads",
    2: "index_topk_blocks index_kpool index_num_sink_tokens index_compression "
    "num_key_value_heads num_experts_per_token num_experts_per_tok moe_topk moe_k swa_num_key_value_heads",
    1: "n_shared_experts mamba_n_groups n_groups n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size",
    512: "max_position_embeddings n_positions max_seq_len",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")


# Some families have no default for these, and cannot be built without.
_NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "n_shared_experts")


_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MIXED = ["linear_attention", "full_attention"]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
# What the general rules get wrong for a family.
_PARTICULAR = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "dots3_note_text": {"head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "granitemoehybrid": {"layer_types": _MIXED},
    "kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 1,
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "minimax": {"block_size": 32},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [8, 12], "attn_layers": ["local"] * 2}
    | {"local_attn_chunk_length": 32},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32, "tie_word_embeddings": False},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings, layers):
    """Lists with an entry for each layer keep one of each kind. With no `layers`, the depth stays."""
    depth = layers and next((settings[name] for name in _LAYER_COUNTS if settings.get(name)), None)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and layers:
            value = {}
        elif isinstance(value, dict) and (
            name.endswith("config") or "model_type" in value or str(name).isdigit()
        ):
            value = _shrunk(value, layers)
        elif name in _LAYER_COUNTS and value:
            value = layers or value
        elif name in _SIZE_OF and ((type(value) is int and value) or (value is None and name in _NEEDED)):
            value = _SIZE_OF[name]
        elif isinstance(value, list) and len(value) == depth:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = [_SIZE_OF.get(name, each) for each in (kinds * layers)[:layers]]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
            value = 0.0
        elif str(name).endswith(("token_id", "token_index")) and isinstance(value, int | list):
            value = 1 if "pad" in name else 2
        small[name] = value
    if settings.get("kv_lora_rank"):  # latent attention has a key for each head
        small |= {"num_key_value_heads": HEADS} | {name: 8 for name in ["head_dim"] if name in small}
        small.pop("qk_head_dim", None)
    if "expand" in settings and "num_heads" in settings:  # a state-space layer's heads fill its width
        small["head_dim"] = WIDTH * settings["expand"] // HEADS
    if "clip_qkv" in settings and "kv_n_heads" in settings:
        small |= {"rope_theta": 10000.0, "clip_qkv": 8.0}
    return small | _PARTICULAR.get(settings.get("model_type"), {})


def tiny(family, layers=LAYERS, attention=None, **changes):
    transformers = pytest.importorskip("transformers")
    default = transformers.AutoConfig.for_model(family)
    is_decoder = {"is_decoder": True} if hasattr(default, "is_decoder") else {}
    config = type(default).from_dict(_shrunk(default.to_dict(), layers) | is_decoder | changes)
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, attn_implementation=attention)
    with torch.device("meta"):
        if (size := build(copy.deepcopy(config)).num_parameters()) > 10**8:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return build(config, dtype=torch.float32).train()


def batch(kind="both", tokens=96, rows=2):
    """Padding has labels too, so that the loss depends on what the model makes of it."""
    ids = torch.randint(3, VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(tokens))
    inputs, mask = {"input_ids": ids, "labels": ids.clone()}, torch.ones_like(ids)
    if kind == "packed":
        return inputs | {"position_ids": (torch.arange(tokens) % (tokens // 2 - 3)).expand(rows, -1)}
    if kind in ("left", "both"):
        mask[0, :7] = 0
    if kind in ("right", "both"):
        mask[-1, -tokens // 3 - 2 :] = 0
    if kind == "gaps":
        mask[0, 20:25] = 0
    return inputs | {"attention_mask": mask}


def on(device, inputs):
    return {name: each.to(device) for name, each in inputs.items()}


def without_kernels(graph, inputs, run=boxed_nop):
    """Inductor's decompositions and partitioner, which is all that a plan depends on."""

    def partition(*args, **kwargs):
        return partitioners.min_cut_rematerialization_partition(*args, **kwargs)

    settings = {
        "partition_fn": partition,
        "decompositions": select_decomp_table(),
        "keep_inference_input_mutations": True,
    }
    return aot_autograd(fw_compiler=run, **settings)(graph, inputs)


def step(model, inputs, loss_of=lambda output: output.loss):
    """The loss, and then each gradient."""
    model.zero_grad()
    (loss := loss_of(model(**inputs))).backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    return [loss.detach(), *(torch.zeros_like(each) if each.grad is None else each.grad for each in trained)]


def without_cudnn():
    """It alone gives a query that sees no key, as in left padding, another result than zeros."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def error(model, reference, inputs, **options):
    got = step(model, inputs, **options)
    with without_cudnn():
        return relative_error(got, step(reference, inputs, **options))
