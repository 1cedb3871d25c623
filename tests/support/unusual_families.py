"""Tiny models of the families that take more than token ids, with their inputs."""

import functools

import torch
import transformers

from support.tiny_models import HEADS, LAYERS, VOCABULARY, WIDTH, batch, tiny


def _captioner():
    vision = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": HEADS, "image_size": 32}
    return tiny("git", vision_config=vision), batch() | {"pixel_values": torch.randn(2, 3, 32, 32)}


def _with_a_small_tower():
    return tiny("gemma3n", vision_config={"architecture": "test_resnet", "hidden_size": WIDTH}), batch()


def _musician(name):
    """It has a head for each codebook."""
    sizes = {"hidden_size": WIDTH, "ffn_dim": 96, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 1, "num_codebooks": 2}
    config = getattr(transformers, f"{name}DecoderConfig")(**sizes, **tokens, dropout=0.0)
    codes = batch(rows=4)["input_ids"]
    inputs = {"input_ids": codes, "labels": codes.view(2, 2, -1).transpose(1, 2)}
    return getattr(transformers, f"{name}ForCausalLM")(config).train(), batch() | inputs


def _drafter(family):
    """It attends to the keys of another model, and has no loss of its own."""
    text = tiny(family.replace("assistant", "text")).config.to_dict()
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(family, text_config=text, backbone_hidden_size=WIDTH)
    shared = {kind: torch.randn(2, 2, 2, 96, 16).unbind() for kind in text["layer_types"]}
    inputs = {"inputs_embeds": torch.randn(2, 96, 2 * WIDTH), "shared_kv_states": shared}
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    return model, inputs | {"attention_mask": batch()["attention_mask"]}


BUILDERS = {
    "gemma3n": _with_a_small_tower,
    "gemma4_assistant": functools.partial(_drafter, "gemma4_assistant"),
    "gemma4_unified_assistant": functools.partial(_drafter, "gemma4_unified_assistant"),
    "git": _captioner,
    "musicgen": functools.partial(_musician, "Musicgen"),
    "musicgen_melody": functools.partial(_musician, "MusicgenMelody"),
}
