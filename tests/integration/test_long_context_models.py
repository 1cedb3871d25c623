"""Unmodified Hugging Face decoders under chunking."""

import pytest
import torch
from peak import peak_bytes
from support.compiling import Partitioned, gradients, relative_error

import compat
from compat.long_context import ops, plans

transformers = pytest.importorskip("transformers")

LOSS = "ForCausalLM"  # GPT-2 does not name its loss, and the warning about that breaks the graph


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_neox", "gpt2"])
def test_family_is_chunked_throughout_and_gets_eagers_gradients(family, device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "attn_pdrop": 0.0, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, vocab_size=2048, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    model.loss_type = LOSS
    ids = torch.randint(2048, (2, 130), device=device)

    def loss(ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    compat.apply("min_cut", min_sequence=130, chunk_tokens=8)
    compiled = Partitioned(loss)
    got, want = (gradients(function, [ids], model.parameters()) for function in (compiled, loss))
    assert relative_error(got, want) <= 1e-5
    assert plans()[-1].chunk_tokens == 8
    assert not [node for node in compiled.backward.graph.nodes if ops.op_name(node) in ("mm", "addmm")]
    logits_bytes = 2 * 130 * 2048 * 4
    assert peak_bytes(lambda: compiled(ids).backward(), device) < logits_bytes


def fine_tune(device, wrap):
    name = "distilbert/distilgpt2"
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout).to(device).train()
    model.loss_type = LOSS
    text = " ".join(f"Line {n}: the backward pass rebuilds block {n % 6} from its input." for n in range(30))
    ids = (
        transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        .input_ids[:, :256]
        .to(device)
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    step = wrap(lambda: model(input_ids=ids, labels=ids, use_cache=False).loss)
    for _ in range(5):
        loss = step()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
def test_a_pretrained_model_fine_tunes_to_eagers_losses_under_inductor(device):
    compat.apply("min_cut", min_sequence=256, chunk_tokens=64)
    eager, chunked = fine_tune(device, lambda step: step), fine_tune(device, torch.compile)
    assert plans()[-1].chunk_tokens == 64
    assert eager[-1] < eager[0]
    assert chunked == pytest.approx(eager, rel=1e-4)
