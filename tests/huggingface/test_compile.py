"""Tiny models with `compat.huggingface.compile`, against copies that are left eager."""

import copy
import functools
import inspect
import pickle
import re

import pytest
import torch
import transformers
from support import families
from support.compiling import relative_error
from support.one_line import adapted, checkpointed, compiled, on_the_floor, peak_of, warnings_in
from support.tiny_models import LAYERS, batch, error, step, tiny
from torch.utils.checkpoint import checkpoint

import compat
import compat.huggingface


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
    assert not re.search("as before|checkpointing", str(handle))


def test_what_has_no_layout_keeps_the_dense_mask():
    model, reference, handle = compiled(tiny("llama"))
    assert error(model, reference, batch("gaps")) < 1e-5
    assert "there are masked tokens between" in str(handle)
    four_axes = batch() | {"attention_mask": (torch.rand(2, 1, 96, 96) < 0.5) | torch.eye(96).bool()}
    assert error(model, reference, four_axes) < 1e-5
    assert "a dense mask, as the batch has one" in str(handle)


@pytest.mark.parametrize(
    ("family", "outcome"),
    [
        ("gemma3_text", families.FULL),  # windows, and a tied head
        ("mixtral", families.FULL),  # an auxiliary loss
        ("gemma3n_text", families.FULL),  # it clamps a weight in place
        ("cohere", families.FULL),  # scaled logits
        ("gpt_oss", families.FULL),  # sinks
        (
            "git",
            "A dense mask",
        ),  # an image tower inside, whose layers are no blocks
        ("rwkv", "Recurrent blocks run whole, under checkpointing"),
    ],
)
def test_a_few_families(family, outcome):
    if family in ("mixtral", "gpt_oss"):  # earlier ones have no experts that torch can trace in fp32
        pytest.importorskip("transformers", minversion="5.27")
    got, details, _ = families.judge(family, is_thorough=family == "cohere")
    assert got == outcome, details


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


def test_a_backend_that_makes_no_plan_keeps_checkpointing(caplog):
    model, reference, _ = compiled(checkpointed(tiny("llama")), backend="eager")
    assert error(model, reference, batch()) < 1e-5
    assert peak_of(model, batch()) <= peak_of(reference, batch())
    assert all("no plan was made" in each for each in warnings_in(caplog))
    assert warnings_in(caplog)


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


@pytest.mark.skipif(compat.torch_matches("<2.7"), reason="stock torch cannot trace a whole model either")
def test_a_compiled_evaluation_is_one_graph_and_a_copy_can_be_compiled():
    model, reference, _ = compiled(tiny("llama", layers=1))
    step(model, inputs := batch() | {"use_cache": False})
    again, _, handle = compiled(copy.deepcopy(model))
    assert error(again, reference, inputs) < 1e-5
    assert (handle.report().blocks, handle.report().unknown) == ({"attention saved": 1}, ())
    with torch.no_grad():
        got = torch.compile(model.eval(), backend="eager", fullgraph=True)(**inputs).logits
    torch.testing.assert_close(got, reference(**inputs).logits)


def test_remove_leaves_nothing():
    model, reference, handle = compiled(tiny("llama", layers=1))
    step(model, batch())
    handle.remove()
    handle.remove()
    assert [set(vars(each)) for each in model.modules()] == [set(vars(each)) for each in reference.modules()]
    assert error(model, reference, batch()) == 0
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
    assert not re.search("as before|checkpointing", str(handle))


def test_other_models_and_a_second_call_are_refused():
    with pytest.raises(TypeError, match="expected a transformers model"):
        compat.huggingface.compile(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="already compiled"):
        compat.huggingface.compile(compiled(tiny("llama", layers=1))[0])


def test_bad_input_raises_its_own_error_and_leaves_the_model_compiled():
    model, reference, handle = compiled(tiny("llama", layers=1))
    with pytest.raises(ValueError, match="batch_size"):
        model(**batch() | {"labels": batch(tokens=50)["labels"]})
    assert error(model, reference, batch()) < 1e-5
    assert not re.search("as before|checkpointing", str(handle))


def test_torchs_own_checkpoint_around_a_block():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, reference, handle = compiled(tiny("llama"), peak_memory="1GiB")
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    for each in (model, reference):  # two forwards before one backward, as in DPO
        (each(**batch()).loss + each(**batch("left")).loss).backward()
    assert relative_error(*([each.grad for each in one.parameters()] for one in (model, reference))) < 1e-5
    assert "runs each block twice" in str(handle)


def test_under_torch_compile_the_parts_stay_apart():
    model, reference, handle = compiled(tiny("llama"))
    assert error(torch.compile(model, backend="eager"), reference, batch()) < 1e-5
    assert "no full logits" in str(handle)
    assert "in chunks" in str(handle)


@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_lora(is_compiled_first):
    model, reference, handle = compiled(tiny("llama") if is_compiled_first else adapted(tiny("llama")))
    if is_compiled_first:
        model, reference = adapted(model), adapted(reference)
    assert error(model, reference, batch()) < 1e-5
    assert handle.report().blocks == {"attention saved": LAYERS}
    assert "no full logits" in str(handle)


def test_layers_that_are_replicated_later_are_compiled_too():
    model, reference, handle = compiled(tiny("llama"))
    model, reference = (adapted(each, layer_replication=[(0, 2), (1, 2)]) for each in (model, reference))
    assert error(model, reference, batch()) < 1e-5
    assert handle.report().blocks == {"attention saved": 3}


def halved(block, *args, **kwargs):
    return type(block).forward(block, *args, **kwargs) / 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_users_forwards_and_nothing_of_ours(duplicate):
    model = tiny("llama")
    model.model.layers[0].forward = functools.partial(halved, model.model.layers[0])
    model, reference, _ = on_the_floor(model)
    step(model, batch())
    twin = duplicate(model)
    assert error(twin, reference, batch()) == 0
    assert not any("_replicate_for_data_parallel" in vars(each) for each in twin.modules())


@pytest.mark.skipif(compat.torch_matches("<2.7"), reason="it cannot compile the blocks")
def test_inductors_faults_are_mended_for_each_of_our_graphs_and_no_longer(monkeypatch):
    from torch._inductor.graph import GraphLowering

    def is_mended():
        return "gpu_kernels" in (torch.compiler.config.cache_key_tag or "")

    def lower(graph, *args, original=GraphLowering.run):
        seen.add((graph.is_backward, is_mended()))
        return original(graph, *args)

    seen = set()
    monkeypatch.setattr(GraphLowering, "run", lower)
    model, _, _ = compiled(tiny("llama", layers=1), backend="inductor", chunk_tokens=None)
    with torch._inductor.config.patch(fx_graph_cache=False):
        step(model, batch("none", 32, 1))
    assert seen == {(False, True), (True, True)}
    assert not is_mended()
