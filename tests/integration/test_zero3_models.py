"""Hugging Face models train under compat.zero3 as they do under eager ZeRO-3."""

import contextlib
import functools
import itertools
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.workloads import skip_unless_whole_models_compile
from support.zero3 import (
    assert_same_training,
    check_against_eager,
    compile_engine,
    config_for,
    graphs_and_breaks,
    hf_model,
    lm_loss,
    make_engine,
    model_bytes,
    on_ranks,
    tokens,
    train,
)
from torch._dynamo.exc import Unsupported

import compat

pytest.importorskip("deepspeed")
pytest.importorskip("transformers")


def skip_if_transformers_breaks_the_graph(name):
    """Older torch cannot trace recent transformers, with or without DeepSpeed."""
    model, ids = hf_model(name), tokens(0).cpu()
    try:
        torch.compile(model, backend="eager", fullgraph=True)(input_ids=ids, labels=ids)
    except Unsupported as error:
        pytest.skip(f"stock torch cannot trace this release of transformers: {str(error).splitlines()[0]}")


@contextlib.contextmanager
def needs_traceable(name):
    try:
        yield
    except Unsupported:
        skip_if_transformers_breaks_the_graph(name)
        raise


def check_one_graph(name, backend):
    with needs_traceable(name), compat.applied("cpu_scatter_add"):
        engine, handle = check_against_eager(lambda: make_engine(hf_model(name)), backend=backend)
    assert handle.stats().total_gathers == 0
    assert 0 < handle.stats().peak_gathered_bytes < model_bytes(engine)


@pytest.mark.every_release
@on_ranks(("gpt2", "aot_eager"), ("llama", "inductor"))
def test_trains_in_one_graph(name, backend):
    check_one_graph(name, backend)


@pytest.mark.slow
@pytest.mark.every_release
@on_ranks(("llama", "aot_eager"), ("gpt2", "inductor"))
def test_trains_in_one_graph_elsewhere(name, backend):
    check_one_graph(name, backend)


# For features that treat all layers alike. Tracing takes most of their time.
one_layer = functools.partial(hf_model, layers=1)


def tied(name, backend):
    engine, _ = check_against_eager(
        lambda: make_engine(one_layer(name, tie_word_embeddings=True)), backend=backend
    )
    assert engine.module.lm_head.weight is engine.module.get_input_embeddings().weight


def with_lora(name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=name == "gpt2"
    )
    return make_engine(peft.get_peft_model(one_layer(name), config))


def lora(name, backend):
    check_against_eager(lambda: with_lora(name), backend=backend)


def zero_init(name, backend):
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig, deepspeed_config

    def build():
        # transformers gathers each layer to initialise it only while this object lives.
        announcement = HfDeepSpeedConfig(config_for())
        with deepspeed.zero.Init(config_dict_or_path=deepspeed_config(), dtype=torch.float32):
            model = one_layer(name)
        del announcement
        assert model.lm_head.weight.numel() == 0
        return make_engine(model)

    check_against_eager(build, backend=backend)


def accumulation_and_clipping(name, backend):
    def build():
        return make_engine(one_layer(name), gradient_accumulation_steps=2, gradient_clipping=0.1)

    engine, _ = check_against_eager(build, steps=range(6), backend=backend)
    assert engine.get_global_grad_norm() > 0.1


def bf16(name, backend):
    check_against_eager(
        lambda: make_engine(one_layer(name), bf16={"enabled": True}), tolerance=1e-2, backend=backend
    )


def autocast(name, backend):
    def build():
        return make_engine(one_layer(name), torch_autocast={"enabled": True, "dtype": "bfloat16"})

    check_against_eager(build, tolerance=5e-3, backend=backend)


def checkpointing(name, backend, reentrant=False):
    def build():
        model = hf_model(name)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return make_engine(model)

    # Llama's attention sets a context variable, which Dynamo otherwise refuses inside a checkpoint.
    if name == "llama" and compat.torch_matches("<2.10"):
        pytest.skip("Dynamo cannot trace a checkpointed Llama layer before torch 2.10")
    settings = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True} if name == "llama" else {}
    with torch._dynamo.config.patch(settings):
        check_against_eager(build, backend=backend)


def reentrant_checkpointing(name, backend):
    checkpointing(name, backend, reentrant=True)


def uneven_lengths(name, backend):
    """Rank 0 keeps its static graph, while rank 1 moves to a dynamic one."""
    rank = dist.get_rank()

    def loss_of(engine, step):
        return lm_loss(engine, step, length=12 + rank * (3 + step))

    check_against_eager(lambda: make_engine(one_layer(name)), loss_of, graphs=1 + rank, backend=backend)


def min_cut(name, backend):
    """Only rank 1 is long enough to recompute, so the two backward graphs need different weights."""
    length = 12 + 36 * dist.get_rank()
    loss_of = functools.partial(lm_loss, length=length)

    def saved_bytes(engine):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            loss_of(engine, 0)
        return sum(sizes)

    def build():
        return make_engine(hf_model(name), {"stage3_prefetch_bucket_size": 0})

    stock = build()
    compile_engine(stock, backend)
    stock_bytes = saved_bytes(stock)
    compat.apply_all()
    try:
        compat.apply("min_cut", min_sequence=40)
        engine, handle = check_against_eager(build, loss_of, graphs=2, backend=backend)
        assert (saved_bytes(engine) < stock_bytes) == (length > 40)
        assert handle.stats().peak_gathered_bytes < 0.6 * model_bytes(engine)
    finally:
        compat.revert_all()


def skipped_frames(name, backend):
    skip_unless_whole_models_compile()

    def build():
        model = hf_model(name)
        mlp = (model.transformer.h if name == "gpt2" else model.model.layers)[0].mlp
        mlp.forward = torch.compiler.disable(mlp.forward)
        return make_engine(model)

    _, handle = check_against_eager(build, graphs=None, fullgraph=False, backend=backend)
    assert handle.stats().last_released_param_ids
    assert not handle.stats().held_param_ids


def evaluate_and_generate(name, backend, build=lambda name: make_engine(one_layer(name))):
    results = []
    for compiled in (False, True):
        engine = build(name)
        if compiled:
            compile_engine(engine, backend)
        result = train(engine, steps=range(1))
        engine.eval()
        with torch.no_grad():
            result["evaluated"] = lm_loss(engine, 9)
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        generated = engine.module.generate(input_ids=tokens(9), use_cache=True, synced_gpus=True, **settings)
        result.update(sequences=generated.sequences, logits=generated.logits)
        engine.train()
        results.append(result | {"afterwards": train(engine, steps=range(1, 3))})
    assert_same_training(results[1], results[0])
    assert graphs_and_breaks()[1] == 0


def generate_with_lora(name, backend):
    evaluate_and_generate(name, backend, with_lora)


FEATURES = {
    feature.__name__: feature
    for feature in (
        tied,
        lora,
        zero_init,
        accumulation_and_clipping,
        bf16,
        autocast,
        checkpointing,
        reentrant_checkpointing,
        uneven_lengths,
        min_cut,
        skipped_frames,
        evaluate_and_generate,
        generate_with_lora,
    )
}
VARIATIONS = ("reentrant_checkpointing", "generate_with_lora")
USUAL = [(feature, "llama", "aot_eager") for feature in FEATURES if feature not in VARIATIONS]
USUAL.append(("checkpointing", "gpt2", "aot_eager"))
OTHERS = [
    case
    for case in itertools.product(FEATURES, ("llama", "gpt2"), ("aot_eager", "inductor"))
    if case not in USUAL
]


@on_ranks(*USUAL)
def test_feature(feature, name, backend):
    with needs_traceable(name):
        FEATURES[feature](name, backend)


@pytest.mark.slow
@on_ranks(*OTHERS)
def test_feature_elsewhere(feature, name, backend):
    with needs_traceable(name):
        FEATURES[feature](name, backend)


# test_zero3_ranks.py has three ranks on a small model.
@pytest.mark.slow
@on_ranks(("llama", "aot_eager"), ("gpt2", "inductor"), world=3)
def test_three_ranks(name, backend):
    with needs_traceable(name):
        check_against_eager(lambda: make_engine(hf_model(name)), backend=backend)


@on_ranks()
def test_the_trainer_example():
    pytest.importorskip("accelerate")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "zero3_trainer.py"))
    expected = example["train"](backend=None, steps=4)
    assert graphs_and_breaks() == (0, 0)
    with needs_traceable("llama"):
        losses = example["train"](backend="aot_eager", steps=4)
    assert graphs_and_breaks() == (1, 0)
    assert len(losses) == 4
    assert all(map(math.isfinite, losses))
    assert losses == pytest.approx(expected, abs=1e-4)
