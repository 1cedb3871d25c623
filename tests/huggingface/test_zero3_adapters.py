"""LoRA under ZeRO-3, where the first block's input needs no gradient."""

import pytest
import torch
from peak import peak_bytes
from support.one_line import adapted
from support.ranks import run_ranks
from support.tiny_models import batch, tiny, without_kernels

import compat.huggingface

ADAPTERS = {
    "blocks": {"target_modules": ["q_proj", "down_proj"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "hybrid": {"target_modules": ["q_proj", "in_proj"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]},
}


def train(kind, backend):
    import deepspeed

    model = tiny(
        "lfm2" if kind == "hybrid" else "llama", vocab_size=8000, tie_word_embeddings=kind == "tokens"
    )
    handle = backend and compat.huggingface.compile(model, backend=backend, chunk_tokens=32)
    model = adapted(model, **ADAPTERS[kind])
    trained = [each for each in model.parameters() if each.requires_grad]
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10**4,
    }
    before = [each.detach().clone() for each in trained]
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained, lr=0.5), config=config)[0]
    inputs = batch(tokens=300 + torch.distributed.get_rank())
    inputs = {name: each.to(engine.device) for name, each in inputs.items()}
    for _ in range(2):
        peak = peak_bytes(lambda: engine.backward(engine(**inputs).loss), engine.device)
        engine.step()
    moves = [
        deepspeed.utils.safe_get_full_fp32_param(each).cpu() - old
        for each, old in zip(trained, before, strict=True)
    ]
    if handle and backend != "eager" and kind != "hybrid":
        assert list(handle.report().blocks) == ["attention saved"]
        assert peak < 2 * 300 * 8000 * 4, f"{peak}\n{handle}"
        with pytest.raises(RuntimeError, match=r"gathered.*keep_logits"):
            engine(**inputs).logits.sum()
    return moves


def on_a_rank(kind):
    from deepspeed_on_cpu import prepare_deepspeed

    prepare_deepspeed()
    want = train(kind, None)
    assert all(each.any() for each in want)
    for backend in ("eager", without_kernels):
        torch.testing.assert_close(train(kind, backend), want, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["head", "hybrid", *(pytest.param(each, marks=pytest.mark.slow) for each in ("blocks", "tokens"))]
)
def test_the_adapters_move_as_in_stock_and_the_logits_are_spared(kind):
    pytest.importorskip("deepspeed")
    run_ranks(on_a_rank, kind)
