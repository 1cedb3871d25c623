"""Blocks with a scan or a convolution run in segments, and keep packed documents apart."""

import copy
import itertools
import types

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peak import peak_bytes
from support.compiling import relative_error
from support.one_line import (
    CPU,
    adapted,
    checkpointed,
    compiled,
    hybrid,
    needs_states,
    on_the_floor,
    packed,
    peak_of,
    step_apart,
    warnings_in,
)
from support.tiny_models import batch, error, on, step, tiny
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

from compat.huggingface._recurrent.tiles import Crossings, cut

FAMILIES = ["qwen3_5_text", "nemotron_h", "granitemoehybrid", "lfm2"]
LENGTHS = [70, 1, 9, 33, 5, 150]
# On a GPU the mixers run the kernels that are installed, some of which use TF32.
TOLERANCE = {"cpu": 1e-5, "cuda": 1e-2}


def mixer_of(model):
    return model.model.layers[0].linear_attn


@needs_states
@pytest.mark.parametrize("family", FAMILIES)
def test_segments_give_eagers_gradients(family, device):
    model, reference, handle = on_the_floor(hybrid(family).to(device))
    inputs = on(device, batch(tokens=129)) | ({"output_router_logits": True} if "moe" in family else {})
    assert error(model, reference, inputs) < TOLERANCE[device.type]
    assert handle.report().blocks["in segments"] == 1
    assert "segments of up to 65 tokens" in str(handle)


@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1"])
def test_documents_stay_apart_in_training_and_in_evaluation(family, device):
    model, reference, _ = on_the_floor(hybrid(family).to(device))
    inputs, documents = packed(LENGTHS, left=9, right=5)
    inputs, want = on(device, inputs), step_apart(reference, [on(device, each) for each in documents])
    assert relative_error(step(model, inputs), want) < TOLERANCE[device.type]
    with torch.no_grad():
        assert model.eval()(**inputs).loss.item() == pytest.approx(want[0].item(), rel=TOLERANCE[device.type])


def with_a_hook(model):
    mixer_of(model).out_proj.register_forward_hook(lambda *_: None)


def in_torchs_reentrant_checkpoints(model):
    layers, kind = model.model.layers, wrappers.CheckpointImpl.REENTRANT
    for place, layer in enumerate(layers):
        layers[place] = wrappers.checkpoint_wrapper(layer, kind)


@pytest.mark.parametrize("change", [with_a_hook, in_torchs_reentrant_checkpoints, checkpointed])
@pytest.mark.parametrize("min_sequence", [1, 1000])
def test_documents_stay_apart_however_a_block_runs(change, min_sequence):
    model, reference, _ = on_the_floor(hybrid(use_cache=False), min_sequence=min_sequence)
    change(model)
    inputs, documents = packed([40, 3, 21])
    inputs = {name: each.repeat(2, 1) for name, each in inputs.items()}
    assert relative_error(step(model, inputs), step_apart(reference, documents)) < 1e-5


def test_the_collators_own_boundaries_are_replaced_by_ours():
    model, reference, _ = on_the_floor(hybrid())
    _, documents = packed([70, 9, 33])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    inputs = collate([{"input_ids": each["input_ids"][0].tolist()} for each in documents])
    assert relative_error(step(model, inputs), step_apart(reference, documents)) < 1e-5


def test_an_evaluation_of_documents_still_fills_the_cache():
    model, reference, _ = on_the_floor(hybrid().eval())
    inputs, _ = packed([40, 21])
    with torch.no_grad():
        got, want = (each(**inputs, use_cache=True).past_key_values.layers[0] for each in (model, reference))
    torch.testing.assert_close(got.recurrent_states, want.recurrent_states)


@needs_states
@pytest.mark.parametrize("spoil", [lambda state: state.detach().requires_grad_(), lambda state: state * 0.5])
def test_a_kernel_that_spoils_the_state_or_its_gradient_is_found_out(spoil, monkeypatch, caplog):
    module = transformers.models.qwen3_5.modeling_qwen3_5
    scan = module.torch_chunk_gated_delta_rule

    def spoiled(*args, **kwargs):
        result, state = scan(*args, **kwargs)
        return result, None if state is None else spoil(state)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", spoiled)
    model, reference, _ = on_the_floor(hybrid())
    assert error(model, reference, batch()) < 1e-5
    assert any("do not give its own result" in each for each in warnings_in(caplog))


@needs_states
@pytest.mark.parametrize("family", ["mamba", "falcon_mamba"])
def test_a_scan_that_takes_no_state_goes_on_from_one(family, device):
    model, reference, handle = on_the_floor(hybrid(family).to(device))
    assert error(model, reference, on(device, batch(tokens=129))) < TOLERANCE[device.type]
    assert handle.report().blocks == {"in segments": 2}


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_a_decoder_that_hands_no_arguments_on_keeps_documents_apart_or_refuses(family):
    model, reference, _ = on_the_floor(tiny(family, use_cache=False))
    inputs, documents = packed([40, 3, 21])
    assert relative_error(step(model, inputs), step_apart(reference, documents)) < 1e-4
    with torch.autograd.graph.save_on_cpu(), pytest.raises(ValueError, match="cannot keep packed documents"):
        model(**inputs)


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_forward_of_the_users_sees_the_whole_batch(is_set_first):
    def forward(self, hidden_states, **kwargs):
        shapes.add(hidden_states.shape[:2])
        return type(self).forward(self, hidden_states, **kwargs)

    shapes, model = set(), hybrid()
    if not is_set_first:
        on_the_floor(model)
    mixer_of(model).forward = types.MethodType(forward, mixer_of(model))
    if is_set_first:
        on_the_floor(model)
    step(model, batch())
    assert shapes == {(2, 96)}


@needs_states
def test_a_block_that_counts_its_tokens_counts_each_once(monkeypatch, caplog):
    def counting(self, hidden):
        self.seen += hidden.shape[:-1].numel()
        return hidden

    model, _, _ = on_the_floor(hybrid())
    activation = model.model.layers[0].mlp.act_fn
    activation.register_buffer("seen", torch.zeros(()))
    monkeypatch.setattr(activation, "forward", types.MethodType(counting, activation))
    monkeypatch.setattr("compat.huggingface._transformers.is_library_code", lambda _: True)
    step(model, batch())
    assert activation.seen == 2 * 96
    assert any("changes its own attributes" in each for each in warnings_in(caplog))


@needs_states
def test_the_trial_draws_no_random_numbers_and_passes_with_dropout():
    model, _, handle = on_the_floor(adapted(hybrid(), lora_dropout=0.3))
    steps = []
    for _ in range(2):
        torch.manual_seed(0)
        steps.append([each.clone() for each in step(model, batch())])
    assert relative_error(*steps) == 0
    assert handle.report().blocks["in segments"] == 1


@needs_states
def test_lora_on_experts_runs_in_segments():
    model, reference, handle = on_the_floor(adapted(hybrid("qwen3_5_moe_text")))
    assert error(model, reference, batch()) < 1e-5
    assert handle.report().blocks["in segments"] == 1


@needs_states
def test_segments_under_autocast():
    def under_autocast(model):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch()).loss
        loss.backward()
        return [each.grad for each in model.parameters()]

    model, reference, handle = on_the_floor(hybrid())
    exact = step(copy.deepcopy(reference), batch())[1:]
    assert relative_error(under_autocast(model), exact) < 2 * relative_error(under_autocast(reference), exact)
    assert handle.report().blocks["in segments"] == 1


@needs_states
def test_the_peak_is_well_below_checkpointings_and_is_predicted():
    model, reference, handle = compiled(hybrid(), chunk_tokens="auto")
    inputs = batch("none", 10240, rows=1)
    peak = peak_of(model, inputs)
    assert peak < 0.5 * peak_of(checkpointed(reference), inputs)
    assert handle.report().predicted_peak == pytest.approx(peak, rel=0.15)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.none() | st.integers(1, 400))
def test_tiles_hold_each_token_once_and_in_its_sequences_order(lengths, most):
    starts = tuple(itertools.accumulate(lengths, initial=0))
    tiling, sequences = cut(starts[:-1], 1, starts[-1], most, CPU, Crossings()), []
    order = torch.arange(starts[-1]) if tiling.order is None else tiling.order
    for tile, tokens in zip(tiling.tiles, order.split([each.tokens for each in tiling.tiles]), strict=True):
        entries = tokens.view(tile.rows.shape) if tile.spread is None else tokens[tile.spread]
        assert torch.equal(entries, tile.columns)
        assert tile.kept is None or torch.equal(entries.flatten()[tile.kept], tokens)
        if tile.takes_state:
            assert tile.tokens > 1
            sequences[-1] += tokens.tolist()
        else:
            sequences += [row.unique_consecutive().tolist() for row in entries]
    assert sorted(sequences) == [list(range(*each)) for each in itertools.pairwise(starts)]


def test_the_trial_does_not_set_the_peak_of_a_short_first_batch(caplog):
    model, reference, _ = compiled(checkpointed(tiny("granitemoehybrid")), chunk_tokens="auto")
    inputs = batch("none", 128, rows=1)
    first, stock = (
        peak_bytes(lambda each=each: each(**inputs).loss.backward(), CPU) for each in (model, reference)
    )
    assert first <= 1.02 * stock
    assert not warnings_in(caplog)
