"""Tiny models with `compat.huggingface.compile`, against copies that are left eager."""

import copy
import functools
import gc
import inspect
import logging
import pickle
import re

import pytest
import torch
import transformers
from peak import peak_bytes
from support import families
from support.compiling import relative_error
from support.tiny_models import HEADS, LAYERS, VOCABULARY, batch, error, step, tiny, without_kernels
from torch.utils.checkpoint import checkpoint

import compat
import compat.huggingface

CPU = torch.device("cpu")
# On torch 2.6 the CPU's fused attention takes no grouped queries, and dense scores would decide the peak.
FUSED = {"num_key_value_heads": HEADS} if compat.torch_matches("<2.7") else {}


def compiled(model, **options):
    """The model, an eager copy, and the handle."""
    reference = copy.deepcopy(model)
    settings = {"backend": without_kernels, "chunk_tokens": 32} | options
    return model, reference, compat.huggingface.compile(model, **settings)


def checkpointed(model, **options):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(**options)
    return model


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def peak_of(model, inputs):
    step(model, inputs)
    model.zero_grad()
    return peak_bytes(lambda: model(**inputs).loss.backward(), CPU)


@pytest.mark.every_release
def test_each_kind_of_batch_has_eagers_gradients_and_blocks_share_their_graphs(caplog):
    model, reference, handle = compiled(tiny("llama", layers=3, use_cache=False))
    for kind, tokens in [("right", 96), ("left", 101), ("packed", 110), ("both", 70)]:
        assert error(model, reference, batch(kind, tokens)) < 1e-5, kind
    if compat.torch_matches("<2.7") and transformers.__version__.startswith("5.27"):
        assert len(warnings_in(caplog)) == 1  # that Dynamo cannot trace the wrappers of the Hub's kernels
        return
    # For the first length, for all others, and for positions that differ by row.
    assert "3 x LlamaDecoderLayer:\n  compiled; graphs: 3\n" in str(handle)
    assert "dense" not in str(handle)
    assert not warnings_in(caplog)


@pytest.mark.every_release
def test_parameters_that_are_unfrozen_later_get_eagers_gradients():
    model = tiny("llama", layers=2)
    for part in (model.model.layers[1].mlp, model.model.norm, model.lm_head):
        part.requires_grad_(False)
    model, reference, _ = compiled(model)
    step(model, batch())
    for each in (model, reference):
        each.requires_grad_(True).zero_grad()
    assert error(model, reference, batch()) < 1e-5
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_buffer_that_is_trained_later_gets_eagers_gradient():
    model = tiny("llama", layers=1)
    norm = model.model.layers[0].input_layernorm
    norm.register_buffer("weight", norm._parameters.pop("weight").detach())
    model, reference, _ = compiled(model)
    step(model, batch())
    ours, eagers = (
        each.model.layers[0].input_layernorm.weight.requires_grad_() for each in (model, reference)
    )
    for each in (model, reference):
        step(each, batch())
    torch.testing.assert_close(ours.grad, eagers.grad)


def lay_out_by_column(block):
    weight = block.mlp.up_proj.weight
    weight.data = weight.data.t().contiguous().t()


@pytest.mark.parametrize("change", [lambda block: block.input_layernorm.half(), lay_out_by_column])
def test_a_parameter_that_changes_in_place_gets_a_graph_of_its_own(change):
    model, _, handle = compiled(tiny("llama", layers=1))
    step(model, batch())
    change(model.model.layers[0])
    step(model, batch())
    assert "LlamaDecoderLayer:\n  compiled; graphs: 2\n" in str(handle)


def test_under_inductor(device):
    model = tiny("llama", layers=1).to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    model, reference, handle = compiled(model, backend="inductor", offload=True)
    inputs = {name: each.to(device) for name, each in batch().items()}
    assert error(model, reference, inputs) < (3e-2 if device.type == "cuda" else 1e-5)
    assert "in chunks" in str(handle)
    assert "as before" not in str(handle)


def test_what_has_no_layout_keeps_the_dense_mask():
    model, reference, handle = compiled(tiny("llama"))
    assert error(model, reference, batch("gaps")) < 1e-5
    assert "there are masked tokens between" in str(handle)
    four_axes = batch() | {"attention_mask": (torch.rand(2, 1, 96, 96) < 0.5) | torch.eye(96).bool()}
    assert error(model, reference, four_axes) < 1e-5
    assert "a dense mask, as the batch has one" in str(handle)


def test_attention_with_dropout_keeps_the_dense_mask():
    model, _, handle = compiled(tiny("llama", attention_dropout=0.5))
    assert not torch.equal(step(model, batch())[0], step(model, batch())[0])
    assert "its attention has dropout" in str(handle)


@pytest.mark.parametrize(
    ("family", "outcome"),
    [
        ("gemma3_text", families.FULL),  # windows, and a tied head
        ("mixtral", families.FULL),  # an auxiliary loss
        ("cohere", families.FULL),  # scaled logits
        ("gpt_oss", "A dense mask"),  # sinks
        ("git", "A dense mask"),  # an image tower inside, whose layers are no blocks
        ("mamba", "Recurrent or convolutional blocks run as before"),
    ],
)
def test_a_few_families(family, outcome):
    if family == "mixtral":  # earlier ones have no experts that torch can trace in fp32
        pytest.importorskip("transformers", minversion="5.27")
    got, details = families.judge(family)
    assert got == outcome, details


def test_a_config_that_asks_for_a_cache_attends_as_it_did():
    """With a cache, transformers lets packed sequences see each other."""
    model, reference, handle = compiled(tiny("llama", use_cache=True))
    assert error(model, reference, batch("packed")) < 1e-5
    assert "as before" not in str(handle)


def test_a_cache_that_the_call_asks_for_is_filled(caplog):
    model, _, _ = compiled(tiny("llama"))
    assert model(**batch(), use_cache=True)["past_key_values"].get_seq_length() == 96
    assert len(warnings_in(caplog)) == 1


def test_a_checkpointed_block_is_given_no_cache():
    """A reentrant checkpoint's second run would attend to the keys of its first."""
    model, reference, _ = compiled(tiny("llama", layers=1))
    for each in (model, reference):
        each._set_gradient_checkpointing(True, functools.partial(checkpoint, use_reentrant=True))
    got, want = (
        step(each, batch("none") | {"past_key_values": transformers.DynamicCache()})
        for each in (model, reference)
    )
    assert relative_error(got, want) < 1e-5


def test_a_block_may_write_to_a_dict_that_it_is_given():
    model, seen = tiny("llama", layers=1), {}
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: kwargs["seen"].update(done=True), with_kwargs=True
    )
    model, _, _ = compiled(model)
    model(**batch(), seen=seen)
    assert seen == {"done": True}


def test_a_graph_that_is_retained_serves_a_second_backward():
    model, reference, _ = compiled(tiny("llama", layers=1))

    def after_a_backward(output):
        output.loss.backward(retain_graph=True)
        return output.loss

    assert error(model, reference, batch(), loss_of=after_a_backward) < 1e-5


def test_the_losss_own_arguments():
    model, reference, handle = compiled(tiny("gemma3_text", final_logit_softcapping=0.1))
    inputs = batch() | {"num_items_in_batch": torch.tensor(77), "shift_labels": batch()["labels"].flip(1)}
    assert error(model, reference, inputs) < 1e-5
    assert "no full logits" in str(handle)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_half_precision_head_runs_in_slabs(autocast, monkeypatch):
    monkeypatch.setattr("compat.huggingface._slabs._LOGITS_IN_A_SLAB", {"cpu": 1})
    model = tiny("gemma3_text", layers=1, final_logit_softcapping=0.5, tie_word_embeddings=False)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCABULARY) / 4)
    model, reference, handle = compiled(model if autocast else model.bfloat16())
    inputs = batch("none", tokens=40)
    inputs["labels"][0, :9] = -100
    for each in (model, reference):
        each.forward = torch.autocast("cpu", enabled=autocast)(each.forward)
    assert error(model, reference, inputs) < 3e-2
    assert "in slabs of 128 words" in str(handle)
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        model(**inputs | {"labels": inputs["labels"] + VOCABULARY})


def test_logits_are_right_or_say_what_to_pass():
    model, reference, handle = compiled(tiny("llama", layers=1))
    output = model(**batch())
    assert isinstance(output, transformers.modeling_outputs.CausalLMOutputWithPast)
    assert output[0] is output["loss"] is output.loss
    rebuilt = type(output)(dict(output))  # as Accelerate does
    for read in (lambda o: o.logits, lambda o: o["logits"], lambda o: o[1], lambda o: o.get("logits")):
        with pytest.raises(RuntimeError, match="keep_logits=True"):
            read(rebuilt)
    unlabelled, squared = {"input_ids": batch()["input_ids"]}, lambda o: o[-1].square().mean()
    assert error(model, reference, unlabelled | {"use_cache": False}, loss_of=squared) < 1e-5
    assert (
        error(model, reference, batch() | {"use_cache": False, "return_dict": False}, loss_of=squared) < 1e-5
    )
    handle.remove()
    compiled(model, keep_logits=True)
    assert error(model, reference, batch(), loss_of=lambda o: o.loss + o.logits.square().mean()) < 1e-5


def test_a_loss_that_does_more_with_the_logits_gets_them():
    def with_z_loss(logits, labels, **_):
        usual = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return usual + logits.logsumexp(-1).square().mean()

    model = tiny("llama", layers=1)
    model.loss_function = with_z_loss
    model, reference, handle = compiled(model)
    assert error(model, reference, batch()) < 1e-5
    assert type(model(**batch()).logits) is torch.Tensor
    assert "full logits, as the model does more" in str(handle)


def test_full_logits_leave_no_room_to_save_attention():
    model = checkpointed(tiny("llama", vocab_size=2000, **FUSED))
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    model, _, handle = compiled(model)
    for _ in range(2):
        step(model, batch("none"))
    assert f"attention recomputed in {LAYERS} of" in str(handle)


def test_logits_that_are_overwritten_keep_their_earlier_uses():
    def overwriting(logits, labels, **_):
        doubled, flat = (logits * 2).flatten(0, 1), logits.flatten(0, 1)
        with torch.no_grad():
            constant = flat / 3
        logits.mul_(5)
        return sum(
            torch.nn.functional.cross_entropy(each, labels.flatten()) for each in (doubled, flat, constant)
        )

    model = tiny("llama", layers=1)
    model.loss_function = overwriting
    model, reference, _ = compiled(model)
    assert error(model, reference, batch()) < 1e-5


def test_a_backend_that_makes_no_plan_keeps_checkpointing(caplog):
    model, reference, _ = compiled(checkpointed(tiny("llama")), backend="eager")
    assert error(model, reference, batch()) < 1e-5
    assert peak_of(model, batch()) <= peak_of(reference, batch())
    assert all("no plan was made" in each for each in warnings_in(caplog))
    assert warnings_in(caplog)


def test_attention_that_reads_its_data_stays_as_chosen_between_two_graphs():
    """As FlashAttention's wrapper does."""
    calls = []

    @torch.compiler.disable
    def attention(*args, **kwargs):
        calls.append(1)
        return transformers.integrations.sdpa_attention.sdpa_attention_forward(*args, **kwargs)

    transformers.AttentionInterface.register("reads_its_data", attention)
    model, reference, handle = compiled(tiny("llama", attention="reads_its_data"))
    assert error(model, reference, batch("none")) < 1e-5
    assert len(calls) == 2 * LAYERS
    assert "attention stays 'reads_its_data'" in str(handle)
    assert "runs as before" not in str(handle)

    # It cannot be recomputed, so a job with a loss of its own is better off as it was.
    inputs = {"input_ids": batch()["input_ids"]}
    assert error(checkpointed(model), reference, inputs, loss_of=lambda o: o.logits.square().mean()) < 1e-5
    assert "checkpointing stays on" in str(handle)


def test_hooks_still_see_what_they_did():
    model, reference, _ = compiled(tiny("llama"))
    step(model, batch())
    for each in (model, reference):
        each.model.layers[1].mlp.register_forward_hook(lambda module, args, result: 2 * result)
        each.lm_head.register_forward_hook(lambda module, args, logits: logits / logits.std())
    inputs = batch() | {"output_hidden_states": True}
    assert error(model, reference, inputs, loss_of=lambda o: o.loss + sum(o.hidden_states).mean()) < 1e-5


def test_all_but_training_is_as_before(tmp_path):
    model, reference, handle = compiled(tiny("llama"))
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)
    with torch.no_grad():
        assert torch.equal(model(**batch()).logits, reference(**batch()).logits)
    prompt = {"input_ids": batch()["input_ids"][:, :5], "max_new_tokens": 4}
    assert torch.equal(model.eval().generate(**prompt), reference.eval().generate(**prompt))
    assert "compiled" not in str(handle)
    model.train().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(other.state_dict()) == list(reference.state_dict())
        assert other(**batch()).logits is not None
        assert error(other, reference, batch()) == 0
    assert all(each.grad is None for each in model.parameters())


def test_a_loaded_model_stays_compiled_when_it_is_put_in_training_mode(tmp_path):
    tiny("llama", layers=1).save_pretrained(tmp_path)
    model, reference, handle = compiled(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert error(model.train(), reference.train(), batch()) < 1e-5
    assert "no training step" not in str(handle)


def test_remove_leaves_nothing():
    model, reference, handle = compiled(tiny("llama", layers=1))
    step(model, batch())
    handle.remove()
    handle.remove()
    assert [set(vars(each)) for each in model.modules()] == [set(vars(each)) for each in reference.modules()]
    assert error(model, reference, batch()) == 0
    assert not transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping
    assert compat.status()["min_cut"].state != "applied"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_tokens": 0}, "chunk_tokens"),
        ({"peak_memory": "lots"}, "peak_memory"),
        ({"min_sequence": -1}, "min_sequence"),
        ({"offload": "yes"}, "offload"),
        ({"recompute_attention": 1}, "recompute_attention"),
        ({"chunks": 4}, "takes chunks"),
        ({"mode": "reduce-overhead"}, "CUDA graphs"),
        ({"backend": "cudagraphs"}, "CUDA graphs"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = tiny("llama", layers=1)
    with pytest.raises(ValueError, match=message):
        compat.huggingface.compile(model, **options)
    assert not any("forward" in vars(each) for each in model.modules())


@pytest.mark.skipif(compat.torch_matches("<2.8"), reason="torch has no guard_filter_fn")
def test_an_option_that_is_for_dynamo_reaches_it():
    filtered = []
    options = {"guard_filter_fn": lambda guards: filtered.extend(guards) or [True] * len(guards)}
    model, reference, handle = compiled(tiny("llama", layers=1), options=options)
    assert error(model, reference, batch()) < 1e-5
    assert filtered
    assert "as before" not in str(handle)


def test_other_models_and_a_second_call_are_refused():
    with pytest.raises(TypeError, match="expected a transformers model"):
        compat.huggingface.compile(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="already compiled"):
        compat.huggingface.compile(compiled(tiny("llama", layers=1))[0])


def test_a_block_that_cannot_be_compiled_keeps_its_checkpoint_and_warns_once(caplog):
    model, calls = checkpointed(tiny("llama")), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(torch.compiler.disable(lambda *_: calls.append(1)))
    model, reference, handle = compiled(model)
    for _ in range(2):
        assert error(model, reference, batch()) < 1e-5
    assert len(calls) == 2 * 2 * 2 * LAYERS  # steps, models, and a second run in the backward
    assert len(warnings_in(caplog)) == 1
    assert "cannot be compiled" in str(handle)


def test_bad_input_raises_its_own_error_and_leaves_the_model_compiled():
    model, reference, handle = compiled(tiny("llama", layers=1))
    with pytest.raises(ValueError, match="batch_size"):
        model(**batch() | {"labels": batch(tokens=50)["labels"]})
    assert error(model, reference, batch()) < 1e-5
    assert "as before" not in str(handle)


def test_checkpointing_costs_nothing():
    plain, _, _ = compiled(tiny("llama"))
    model, reference, handle = compiled(checkpointed(tiny("llama")))
    assert error(model, reference, batch()) < 1e-5
    assert f"attention saved in {LAYERS} of" in str(handle)
    assert peak_of(model, batch()) == peak_of(plain, batch())
    assert model.is_gradient_checkpointing


@pytest.mark.parametrize("chunk_tokens", ["auto", None])
def test_the_first_step_peaks_no_higher_than_checkpointing(chunk_tokens):
    """The blocks choose what to save before the head has a plan."""
    deep = checkpointed(tiny("llama", layers=48, vocab_size=2000, **FUSED))
    model, reference, _ = compiled(deep, chunk_tokens=chunk_tokens)
    inputs = batch("none", tokens=256, rows=1)
    gc.collect()  # garbage that is freed during the step would lower its peak
    assert peak_bytes(lambda: model(**inputs).loss.backward(), CPU) <= peak_of(reference, inputs)


def test_the_first_step_recomputes_nothing_that_later_ones_save():
    """That would compile a graph for one step. A head in half precision needs less than one in fp32."""
    wide = checkpointed(tiny("llama", layers=40, vocab_size=8000).bfloat16())
    model, _, handle = compiled(wide, chunk_tokens="auto")
    for _ in range(2):
        step(model, batch("none", tokens=128, rows=1))
        assert "attention saved in 40 of 40" in str(handle)


def test_torchs_own_checkpoint_around_a_block():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, reference, handle = compiled(tiny("llama"), peak_memory="1GiB")
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    for each in (model, reference):  # two forwards before one backward, as in DPO
        (each(**batch()).loss + each(**batch("left")).loss).backward()
    assert relative_error(*([each.grad for each in one.parameters()] for one in (model, reference))) < 1e-5
    assert "peak_memory has no effect" in str(handle)


def test_under_torch_compile_the_parts_stay_apart():
    model, reference, handle = compiled(tiny("llama"))
    assert error(torch.compile(model, backend="eager"), reference, batch()) < 1e-5
    assert "no full logits" in str(handle)
    assert "in chunks" in str(handle)


@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_lora(is_compiled_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model, reference, handle = compiled(tiny("llama") if is_compiled_first else adapted(tiny("llama")))
    if is_compiled_first:
        model, reference = adapted(model), adapted(reference)
    assert error(model, reference, batch()) < 1e-5
    assert "as before" not in str(handle)
    assert "no full logits" in str(handle)


def test_the_prediction_counts_both_gradients_of_a_tied_embedding():
    model, _, handle = compiled(tiny("llama", layers=1, vocab_size=50_000, tie_word_embeddings=True))
    peak = peak_of(model, batch("none", tokens=16, rows=1)) / 2**20
    predicted = float(re.search(r"predicted peak (\S+) MiB for the last", str(handle))[1])
    assert 0.98 < predicted / peak < 1.1


def test_peak_memory_holds_for_the_step_with_the_fewest_layers_recomputing(caplog):
    def peak_with(**options):
        model, reference, handle = compiled(tiny("llama", layers=8), chunk_tokens=256, **options)
        inputs = batch("right", tokens=600)
        assert relative_error(step(model, inputs), step(reference, inputs)) < 1e-5
        return peak_of(model, inputs), str(handle)

    (most, _), (least, _) = peak_with(), peak_with(recompute_attention=True)
    peak, report = peak_with(peak_memory=(limit := (most + least) // 2 + (most - least) // 4))
    assert least < peak <= limit < most
    assert "attention recomputed in" in report
    assert "attention saved in" in report
    assert not warnings_in(caplog)
    peak_with(peak_memory=least // 2)
    assert "predicted to exceed peak_memory" in warnings_in(caplog)[0]
