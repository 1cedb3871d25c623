"""Jobs with our defaults on a GPU's own kernels. In half precision, fp32 eager is the judge of both sides."""

import copy
import functools
import math

import pytest
import torch
import transformers
from support.compiling import relative_error
from support.one_line import adapted, checkpointed, packed, step_apart
from support.tiny_models import batch, on, step, tiny, without_cudnn
from support.trainers import build_trainer

import compat
import compat.huggingface

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE = {"hidden_size": 512, "vocab_size": 20_000, "max_position_embeddings": 8192}
USUAL = WIDE | {"intermediate_size": 1536, "head_dim": 128}
WINDOWED = USUAL | {"sliding_window": 300}
LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
FAMILIES = {
    "llama": USUAL,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"head_dim": 256},
    "gemma3_text": WINDOWED | {"head_dim": 256},
    "gpt_oss": WINDOWED | {"head_dim": 64, "intermediate_size": 512},
    # Each token takes all experts, so that no choice that rounding flips can hide an error.
    "qwen3_moe": USUAL | {"moe_intermediate_size": 256, "num_experts_per_tok": 4},
    "deepseek_v3": USUAL | LATENT,
    "qwen3_5_text": USUAL,
    "lfm2": WIDE,
    "bloom": {"hidden_size": 512, "vocab_size": 20_000},
    "gpt2": {"n_embd": 512, "vocab_size": 20_000, "n_positions": 8192},
}
PADDED = [batch("right", 701, 4), batch("both", 1100, 3)]
SINGLE_ROWS = [batch("none", 2048, 1), batch("right", 2500, 1)]


def loaded(folder, device, family="llama", **settings):
    tiny(family, **FAMILIES[family]).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **settings).train()


def assert_as_exact_as_eager(model, batches, *, documents=(), autocast=None, **options):
    """Returns the handle. `documents` has the lengths for one more batch, which is packed."""
    eager, exact, device = copy.deepcopy(model), copy.deepcopy(model).float(), model.device
    handle = compat.huggingface.compile(model, **options)
    # A loss is scaled in fp16, or its gradients underflow.
    usual = functools.partial(step, loss_of=lambda output: output.loss * 1024)
    jobs = [[functools.partial(usual, inputs=on(device, each))] * 2 for each in batches]
    if documents:
        together, apart = packed(documents)
        each_alone = functools.partial(step_apart, documents=[on(device, each) for each in apart])
        jobs.append([functools.partial(step, inputs=on(device, together)), each_alone])
    for ours, stock in jobs:
        want = stock(exact)
        with torch.autocast(device.type, autocast, enabled=bool(autocast)):
            got = ours(model)
            with without_cudnn():
                usual_result = stock(eager)
        error, eagers = relative_error(got, want), relative_error(usual_result, want)
        print(f"error {error:.1e}, eager's {eagers:.1e}, {handle.report().blocks}")
        assert all(each.isfinite().all() for each in got)
        assert error <= max(1.5 * eagers, 1e-4)
        assert not {"as before", "checkpointed"} & set(handle.report().blocks), str(handle)
    return handle


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_in_bf16(family, device, tmp_path):
    assert_as_exact_as_eager(loaded(tmp_path, device, family, dtype=torch.bfloat16), PADDED)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_single_rows_in_bf16(family, device, tmp_path):
    compat.apply_all()
    model = loaded(tmp_path, device, family, dtype=torch.bfloat16)
    assert_as_exact_as_eager(model, SINGLE_ROWS, documents=[900, 2, 1300, 77, 401], chunk_tokens=512)


def test_a_router_that_masks_all_but_the_best_scores(device):
    model = tiny("phimoe", **USUAL).to(device, torch.bfloat16)
    compat.huggingface.compile(model, chunk_tokens=512)
    assert all(each.isfinite().all() for each in step(model, on(device, PADDED[0])))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_weights_in_fp32(autocast, device, tmp_path):
    assert_as_exact_as_eager(loaded(tmp_path, device), PADDED, autocast=autocast, chunk_tokens=256)


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters(use_dora, device, tmp_path):
    model = adapted(checkpointed(loaded(tmp_path, device, dtype=torch.bfloat16)), use_dora=use_dora)
    assert_as_exact_as_eager(model, PADDED, autocast=torch.bfloat16, chunk_tokens=256)


def test_offloading(device, tmp_path):
    model = loaded(tmp_path, device, dtype=torch.bfloat16)
    assert assert_as_exact_as_eager(model, PADDED, offload=True).report().offloads


@pytest.mark.parametrize("kind", ["Trainer", "SFT+LoRA", "DPO", "GRPO+LoRA"])
def test_a_trainer_in_bf16(kind, device, tmp_path):
    def train(prepare):
        model = tiny("llama", layers=3)
        settings = {"output_dir": tmp_path, "max_steps": 4, "per_device_train_batch_size": 4, "bf16": True}
        settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
        handle = prepare(model)
        trainer = build_trainer(kind, model, settings | {"use_cpu": device.type == "cpu"})
        trainer.train()
        steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
        return [entry[name] for entry in steps for name in ("loss", "grad_norm")], str(handle)

    compat.apply_all()
    (ours, report), (stock, _) = train(compat.huggingface.compile), train(lambda _: None)
    assert all(map(math.isfinite, ours))
    assert ours == pytest.approx(stock, rel=5e-2, abs=2e-2)
    assert "3 x LlamaDecoderLayer:\n  compiled" in report
