"""`compat.huggingface` on CUDA's kernels, at the widths of Llama-3-8B."""

import gc
import re

import pytest
import torch
import torch.nn.functional as F
from peak import peak_bytes
from support.processes import python
from torch._inductor.utils import run_and_get_code

from simulated_cuda.device import counting

transformers = pytest.importorskip("transformers", minversion="5.17")

from support.one_line import adapted, checkpointed  # noqa: E402
from support.tiny_models import tiny  # noqa: E402

import compat.huggingface  # noqa: E402
from compat.huggingface._attention.layout import causal_ranges, lay_out  # noqa: E402
from compat.huggingface._attention.op import attend  # noqa: E402
from compat.huggingface._fit import fit  # noqa: E402

TOKENS, WIDTH, LAYERS = 32768, 4096, 4
STREAM = TOKENS * WIDTH * 2


def test_a_step_holds_two_streams_for_each_layer_and_none_when_it_offloads(device, monkeypatch):
    monkeypatch.setattr(
        transformers.masking_utils, "find_packed_sequence_indices", lambda _: None
    )  # no values
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS, **sizes)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
    model.get_input_embeddings().requires_grad_(False)  # its kernel reads a count from the device
    model.enable_input_require_grads()
    handle = compat.huggingface.compile(model)

    def streams():
        """Held after the forward, and at the peak of a step that accumulates."""
        gc.collect()
        before = torch.cuda.memory_allocated()
        loss = model(input_ids=ids, labels=ids).loss
        held = torch.cuda.memory_allocated() - before
        loss.backward()
        return held / STREAM, peak_bytes(
            lambda: model(input_ids=ids, labels=ids).loss.backward(), device
        ) / STREAM

    streams()
    held, peak = streams()
    assert 2 * LAYERS + 2 < held < 2 * LAYERS + 2.3
    assert peak < 2 * LAYERS + 10.5
    assert "in slabs" in str(handle)

    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    with get_act_offloading_ctx_manager(model, use_streams=False):
        assert streams()[0] < 3.2
    assert "as before" not in str(handle)

    model.activation_checkpointing_enable(offload=True)
    held, peak = streams()
    assert held < 3.2  # beside the last norm's input and result, the hook keeps the embeddings
    assert peak < 13.5
    assert "pinned host memory" in str(handle)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 4}),
        pytest.param("llama", {"num_hidden_layers": 8, "num_key_value_heads": 8}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", {"num_hidden_layers": 8}, marks=pytest.mark.slow),
    ],
)
def test_fit_is_within_a_tenth_of_the_peak(family, sizes, device, monkeypatch, tmp_path):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    (config := transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(tmp_path)
    found = fit(str(tmp_path), TOKENS, 1, "bfloat16", None, 1, None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
    model.get_input_embeddings().requires_grad_(False)
    handle = compat.huggingface.compile(model, recompute_attention=True)
    model(input_ids=ids, labels=ids).loss.backward()
    peak = peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), device)
    projected = (
        found.plans["recompute_attention=True"]["total_accumulating"] - 2 * found.weights - found.optimizer
    )
    assert projected == pytest.approx(peak, rel=0.1)
    assert "dense" not in str(handle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_dropout_runs_on_fused_kernels(device, dtype):
    layout = lay_out(causal_ranges(torch.arange(4096) < torch.tensor([[4096], [3000], [100]])), device)
    operands = [torch.empty(3, 8, 4096, 64, dtype=dtype, device=device, requires_grad=True) for _ in range(3)]

    def step():
        attend(*operands, layout, None, 0.1).backward(operands[0].detach())

    step()
    with counting() as counts:
        peak = peak_bytes(step, device)
    assert counts.matmuls == 0
    assert peak < 3 * 8 * 4096**2 * dtype.itemsize / 3  # of dense scores


def test_cuda_graphs_stay_off_though_the_process_has_them_on(device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    model = tiny("llama").to(device)
    model.get_input_embeddings().requires_grad_(False)
    ids = torch.zeros(1, 64, dtype=torch.long, device=device)
    handle = compat.huggingface.compile(model)
    for _ in range(3):
        with torch._inductor.config.patch({"triton.cudagraphs": True}), counting() as step:
            model(input_ids=ids, labels=ids).loss.backward()
    assert step.graph_launches == 0 < step.matmuls
    assert "as before" not in str(handle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_pieces_launch_without_a_dense_mask(device, dtype):
    positions = torch.arange(TOKENS)
    padded = causal_ranges(((positions > 10) & (positions < 30001))[None])
    windowed = torch.stack([(positions - 1000).clamp(min=0), positions + 1])[:, None]
    layout = lay_out(torch.cat([padded, windowed], dim=1), device)
    operands = [torch.empty(2, TOKENS, heads, 128, dtype=dtype, device=device) for heads in (8, 2, 2)]
    query, key, value = (each.transpose(1, 2).requires_grad_() for each in operands)
    peak = peak_bytes(lambda: attend(query, key, value, layout, None).backward(query.detach()), device)
    assert [each.grad.shape for each in (query, key, value)] == [query.shape, key.shape, value.shape]
    assert peak < 8 * query.nbytes <= 2 * TOKENS**2


def _launches(attention, rows, tokens, device):
    operands = [
        torch.empty(rows, tokens, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8, 8)
    ]
    query, key, value = (each.transpose(1, 2).requires_grad_() for each in operands)
    for _ in range(2):
        with counting() as counts:
            torch.autograd.grad(attention(query, key, value), (query, key, value), query.detach())
    assert counts.host_syncs == 0
    return counts.launches


@pytest.mark.parametrize("kind", ["padded", "packed", "windowed"])
def test_attention_takes_at_most_twice_stocks_launches(kind, device):
    rows, tokens = (32, 512) if kind == "padded" else (2, 4096)
    places = torch.arange(tokens).expand(rows, -1)
    ranges = {
        "padded": causal_ranges(places < torch.randint(tokens // 4, tokens, (rows, 1))),
        "packed": torch.stack([places // 200 * 200, places + 1]),
        "windowed": torch.stack([(places - 511).clamp(min=0), places + 1]),
    }[kind]
    layout, mask = (
        lay_out(ranges, device),
        torch.empty(rows, 1, tokens, tokens, dtype=torch.bool, device=device),
    )

    def stock(query, key, value):
        return F.scaled_dot_product_attention(
            query, key.repeat_interleave(4, 1), value.repeat_interleave(4, 1), mask
        )

    ours = _launches(lambda *operands: attend(*operands, layout, None), rows, tokens, device)
    assert ours <= 2 * _launches(stock, rows, tokens, device)


_ON_TWO_DEVICES = """
import sys, torch, transformers, compat.huggingface
from simulated_cuda.device import configure
from support.tiny_models import tiny, without_kernels
configure()
transformers.masking_utils.find_packed_sequence_indices = lambda _: None
tiny("llama", layers=4, tie_word_embeddings=sys.argv[1] == "tied").save_pretrained("model")
places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1}
places |= {"lm_head": int(sys.argv[1] != "tied")} | {f"model.layers.{n}": n // 2 for n in range(4)}
load = transformers.AutoModelForCausalLM.from_pretrained
model = load("model", device_map=places, dtype=torch.bfloat16, use_kernels=False).train()
model.get_input_embeddings().requires_grad_(False)
handle = compat.huggingface.compile(model, backend=without_kernels, chunk_tokens=32)
ids = torch.zeros(2, 128, dtype=torch.long)
mask = torch.ones_like(ids).index_fill(1, torch.arange(100, 128), 0)
output = model(input_ids=ids.cuda(), attention_mask=mask.cuda(), labels=ids.cuda())
output.loss.backward()
assert all(each.grad.device == each.device for each in model.parameters() if each.requires_grad)
assert output.logits.device == output.loss.device == torch.device("cuda:0")
print(handle)
"""


@pytest.mark.parametrize("head", ["tied", pytest.param("untied", marks=pytest.mark.slow)])
def test_a_device_map_keeps_the_saving(head, tmp_path, pytestconfig):
    paths = ":".join(str(pytestconfig.rootpath / folder) for folder in ("tests", "examples", "."))
    report = python(
        "-c", _ON_TWO_DEVICES, head, cwd=tmp_path, PYTHONPATH=paths, SIMULATED_CUDA_DEVICES="2"
    ).stdout
    assert "attention saved in 4 of 4" in report
    assert "no full logits" in report
    assert "dense" not in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v32", {"num_attention_heads": 16, "num_key_value_heads": 16, "hidden_size": 2048}),
        ("falcon_h1", {"hidden_size": 2048, "vocab_size": 32000}),
    ],
)
def test_sparse_attention_and_mixers_peak_far_below_checkpointing(family, sizes, device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.zeros(1, 16384, dtype=torch.long)
    model.get_input_embeddings().requires_grad_(False)
    model.activation_checkpointing_enable()

    def peak():
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()
        return peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), device)

    stock, handle = peak(), compat.huggingface.compile(model)
    assert (ours := peak()) < 0.25 * stock
    assert handle.report().predicted_peak == pytest.approx(ours, rel=0.2)


def test_a_short_batch_with_adapters_takes_fewer_launches_than_checkpointing(device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    model = adapted(tiny("llama", layers=4, hidden_size=512, vocab_size=8192).to(device, torch.bfloat16))
    model.enable_input_require_grads()
    ids = torch.zeros(2, 200, dtype=torch.long, device=device)

    def launches():
        for _ in range(2):
            with counting() as step:
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return step.launches

    handle = compat.huggingface.compile(model)
    ours = launches()
    handle.remove()
    checkpointed(model.get_base_model())
    assert ours < 0.7 * launches()


def test_our_kernels_wait_for_their_own_stores_with_no_patch_applied(device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    model = tiny("gemma3_text", layers=1, hidden_size=512, head_dim=256, vocab_size=8192).to(
        device, torch.bfloat16
    )
    model.get_input_embeddings().requires_grad_(False)
    ids = torch.zeros(1, 512, dtype=torch.long, device=device)
    compat.huggingface.compile(model)
    _, codes = run_and_get_code(lambda: model(input_ids=ids, labels=ids).loss.backward())
    kernels = "".join(codes).split("@triton.jit")
    between = [re.search(r"(?s)tl\.store\((out_ptr\d+) (.*?)tl\.load\(\1 ", each) for each in kernels]
    assert {"tl.debug_barrier()" in each[2] for each in between if each} == {True}
    assert compat.status()["cuda_reduction_race"].state != "applied"


def test_a_short_batch_with_adapters_peaks_below_checkpointing(device, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "find_packed_sequence_indices", lambda _: None)
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 32000}
    with device:
        config = transformers.LlamaConfig(hidden_size=WIDTH, num_hidden_layers=LAYERS, **sizes)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.zeros(1, 1024, dtype=torch.long)
    model = adapted(checkpointed(base))

    def peak():
        steps = (lambda: model(input_ids=ids, labels=ids).loss.backward(),) * 2
        return [peak_bytes(each, device) for each in steps][-1]

    stock = peak()
    handle = compat.huggingface.compile(model)
    assert peak() <= stock
    assert "compiled, with no full logits" in str(handle)
