"""Unmodified Hugging Face decoders under chunking."""

from pydoc_data.topics import topics

import pytest
import torch
from peak import peak_bytes
from support import against_checkpointing, workloads
from support.compiling import Partitioned, gradients, relative_error

import compat
from compat._graph import ops
from compat.long_context import plans

transformers = pytest.importorskip("transformers")

LOSS = "ForCausalLM"  # GPT-2 does not name its loss, and the warning about that breaks the graph
workloads.skip_unless_whole_models_compile()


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
    assert not [node for node in compiled.backward.graph.nodes if ops.is_linear(node)]
    logits_bytes = 2 * 130 * 2048 * 4
    assert peak_bytes(lambda: compiled(ids).backward(), device) < logits_bytes


@pytest.mark.slow
@pytest.mark.parametrize("job", ["llama", "experts", "lora"])
def test_padded_batches_of_varying_size_get_eagers_gradients_under_inductor(job, device):
    dtype = torch.bfloat16 if job == "experts" else torch.float32
    scale = workloads.Scale(device, dtype, tokens=256, width=32, heads=2, vocabulary=256, layers=1)
    with device:
        model, _ = getattr(workloads, "padded" if job == "llama" else job)(scale)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "mlp.gate.weight" in name:  # no zero adapters, and no near ties in routing
            torch.nn.init.normal_(parameter)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    compat.apply_all()
    compat.apply("min_cut", min_sequence=200, chunk_tokens=64)
    compiled, known = torch.compile(model), len(plans())
    with (
        torch._inductor.config.patch(fallback_random=True),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        for rows, tokens in [(2, 120), (3, 150), (2, 256), (3, 201), (4, 130), (2, 333)]:
            with device:
                batch = workloads.padded_batch(scale, rows, tokens)
            got, want = (
                gradients(lambda call=call, batch=batch: call(**batch).loss, [], trained)
                for call in (compiled, model)
            )
            assert relative_error(got, want) <= (0.1 if job == "experts" else 1e-4)
    chunks = [plan.chunk_tokens for plan in plans()[known:]]
    if job == "experts" and device.type == "cpu" and compat.torch_matches("<2.11"):
        assert 64 in chunks  # there transformers reads the experts' addresses, which breaks the graph
    else:
        assert chunks == [None, None, 64]


@pytest.mark.slow
@pytest.mark.parametrize("job", against_checkpointing.JOBS)
def test_peak_against_checkpointing(job, device):
    against_checkpointing.check(job, device)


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


def train_on_long_text(device, wrap):
    """The losses around two updates, and the peak of the second step."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(topics["specialnames"], truncation=True, max_length=4096, return_tensors="pt").to(
        device
    )
    assert batch.input_ids.shape == (1, 4096)
    optimizer, call, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), wrap(model), []

    def loss():
        value = call(**batch, labels=batch.input_ids.clone()).loss
        losses.append(value.item())
        return value

    loss().backward()
    optimizer.step()
    optimizer.zero_grad()
    peak = peak_bytes(lambda: loss().backward(), device)
    optimizer.step()
    loss()
    print(f"losses {losses}, peak {peak / 2**20:.0f} MiB")
    return losses, peak


@pytest.mark.slow
def test_a_pretrained_model_called_as_usual_has_eagers_losses_in_less_memory(device):
    _, stock_peak = train_on_long_text(device, torch.compile)
    compat.apply_all()
    losses, peak = train_on_long_text(device, torch.compile)
    print(plans()[-1])
    eager, _ = train_on_long_text(device, lambda model: model)
    assert eager[-1] < eager[0]
    assert losses == pytest.approx(eager, rel=1e-4)
    assert peak < 0.6 * stock_peak
