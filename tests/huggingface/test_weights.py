"""Experts, DoRA and quantized layers, against the model's own code."""

import gc

import pytest
import torch
import transformers
from support.compiling import relative_error
from support.one_line import adapted, checkpointed, compiled, peak_of, warnings_in
from support.tiny_models import batch, error, step, tiny
from torch.utils._python_dispatch import TorchDispatchMode

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PLANNED = {"attention saved", "attention recomputed"}


class Calls(TorchDispatchMode):
    """In a backward, which runs under a dispatch mode as it does without."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.names.append(str(function.overloadpacket))
        return function(*args, **kwargs or {})


def ops_in_the_backward(model, inputs):
    loss = model(**inputs).loss
    with Calls() as calls:
        loss.backward()
    return calls.names


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_experts_run_in_chunks_and_the_routers_loss_sees_all_tokens(implementation):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0, initializer_range=0.2)
    model.set_experts_implementation(implementation)
    model, reference, handle = compiled(model)
    for inputs in (batch(), batch("right", 50, 3)):
        assert error(model, reference, inputs) < 1e-4
        assert set(handle.report().blocks) <= PLANNED
    assert ops_in_the_backward(model, inputs).count("compat.experts_backward") == 2


def test_experts_that_are_stacked_in_one_matrix():
    model, reference, handle = compiled(tiny("dbrx", layers=1))
    assert error(model, reference, batch()) < 1e-4
    assert set(handle.report().blocks) <= PLANNED


def test_experts_under_autocast_with_inductors_kernels(device):
    model, reference, handle = compiled(
        tiny("qwen3_moe", num_experts_per_tok=4).to(device), backend="inductor"
    )
    with torch.autocast(device.type, torch.bfloat16):
        assert error(model, reference, {name: each.to(device) for name, each in batch().items()}) < 5e-2
    assert set(handle.report().blocks) <= PLANNED


def test_a_backward_through_experts_outlives_the_model():
    model, reference, handle = compiled(tiny("mixtral"))
    loss, weight = model(**batch()).loss, model.model.embed_tokens.weight
    del model, handle
    gc.collect()
    loss.backward()
    torch.testing.assert_close(weight.grad, step(reference, batch())[1])


def test_lora_on_fused_experts_follows_the_adapters_that_are_on(caplog):
    model, reference, handle = compiled(
        adapted(tiny("qwen3_moe"), lora_alpha=24, target_modules=["q_proj"], target_parameters=EXPERTS)
    )
    assert error(model, reference, batch()) < 1e-4
    assert set(handle.report().blocks) <= PLANNED
    assert not warnings_in(caplog)
    for each in (model, reference):
        each.enable_input_require_grads()
    with model.disable_adapter(), reference.disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, reference(**batch()).loss)


def test_experts_peak_far_below_checkpointing():
    model, reference, _ = compiled(tiny("mixtral", intermediate_size=512), chunk_tokens="auto")
    inputs = batch("none", 2048, rows=1)
    assert peak_of(model, inputs) < 0.3 * peak_of(checkpointed(reference), inputs)


@pytest.mark.parametrize(
    ("has_lora", "tokens"), [(True, 256), pytest.param(False, 1024, marks=pytest.mark.slow)]
)
def test_large_experts_on_a_short_batch_peak_no_higher_than_checkpointing(has_lora, tokens):
    model = tiny("qwen3_moe", layers=1, num_experts=64, num_local_experts=64, moe_intermediate_size=256)
    if has_lora:
        model = adapted(model, target_modules=["q_proj"], target_parameters=EXPERTS)
    model, reference, _ = compiled(checkpointed(model), chunk_tokens="auto")
    inputs = batch("none", tokens, rows=1)
    assert peak_of(model, inputs) <= 1.02 * peak_of(reference, inputs)


def test_a_tiny_first_batch_does_not_cost_longer_ones_their_plan():
    pytest.importorskip("transformers", minversion="5.27")  # whose traced experts hold too much
    model, _, handle = compiled(tiny("gpt_oss", layers=1), chunk_tokens="auto")
    step(model, batch("none", 2, rows=1))
    assert handle.report().blocks == {"checkpointed": 1}
    step(model, batch("none", 256, rows=1))
    assert set(handle.report().blocks) <= PLANNED


def test_a_first_block_that_needs_few_gradients_does_not_cost_the_others_their_plan():
    model = adapted(tiny("llama"), target_modules=["up_proj"])
    model, reference, handle = compiled(model, recompute_attention=True)
    assert error(model, reference, batch()) < 1e-5
    assert handle.report().blocks.get("attention recomputed")


def with_dora(model, **settings):
    return adapted(model, use_dora=True, **settings)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_dora_computes_its_norm_once(family):
    model, reference, handle = compiled(with_dora(tiny(family), fan_in_fan_out=family == "gpt2"))
    assert error(model, reference, batch()) < 1e-4
    assert set(handle.report().blocks) <= PLANNED
    assert not {"aten.sqrt", "aten.linalg_vector_norm", "aten.eye"} & set(ops_in_the_backward(model, batch()))


def quantized(folder, device="cpu", **settings):
    pytest.importorskip("bitsandbytes")
    tiny("qwen2", intermediate_size=512).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device
    )


QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize(("backend", "use_dora"), [({}, True), ({"backend": "inductor"}, False)])
def test_qlora(tmp_path, device, backend, use_dora, caplog):
    model, reference, handle = compiled(
        adapted(quantized(tmp_path, device, **QLORA), use_dora=use_dora), **backend
    )
    assert error(model, reference, {name: each.to(device) for name, each in batch().items()}) < 1e-3
    (blocks, *_) = handle.report().parts
    assert all(plan.chunk_tokens and "compat.weight_4bit.default" not in plan.saved for plan in blocks.plans)
    assert set(handle.report().blocks) <= PLANNED
    assert not warnings_in(caplog)


@pytest.mark.parametrize("kind", ["dora", pytest.param("qlora", marks=pytest.mark.slow)])
def test_the_peak_is_half_of_checkpointings(tmp_path, kind):
    model = (
        with_dora(tiny("qwen2", intermediate_size=512))
        if kind == "dora"
        else adapted(quantized(tmp_path, **QLORA))
    )
    model, reference, _ = compiled(model, chunk_tokens="auto")
    inputs = batch("right", 2048, rows=1)
    assert peak_of(model, inputs) < 0.5 * peak_of(checkpointed(reference), inputs)


@pytest.mark.slow
def test_8bit_layers_are_right_and_no_worse_than_checkpointing(tmp_path):
    model = adapted(quantized(tmp_path, load_in_8bit=True))
    reference = checkpointed(adapted(quantized(tmp_path, load_in_8bit=True)))
    compiled(model)
    inputs = batch("right", 512, rows=1)
    assert relative_error(step(model, inputs), step(reference, inputs)) < 1e-3
    assert peak_of(model, inputs) <= 1.02 * peak_of(reference, inputs)
