"""Blocks that have attention beside a mixer, or whose mixer takes no state, are compiled around an op."""

import gc

import pytest
import torch
from support.compiling import relative_error
from support.one_line import (
    adapted,
    checkpointed,
    compiled,
    hybrid,
    needs_states,
    packed,
    peak_of,
    step_apart,
    warnings_in,
)
from support.tiny_models import batch, error, step, tiny

pytestmark = needs_states
LORA = {"target_modules": ["in_proj", "q_proj"]}


def falcon(**changes):
    return hybrid("falcon_h1", layers=1, **changes)


def gradients_of(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("falcon_h1", "in segments"),
        ("minimax", "whole"),
        pytest.param("zamba", "in segments", marks=pytest.mark.slow),
        pytest.param("zaya", "in segments", marks=pytest.mark.slow),
        pytest.param("inkling_text", "in segments", marks=pytest.mark.slow),
    ],
)
def test_padded_and_packed_batches(family, how, caplog):
    model, reference, handle = compiled(hybrid(family), dynamic=True)
    assert error(model, reference, batch(tokens=129)) < 1e-4
    assert f"its mixers run {how}" in str(handle)
    inputs, documents = packed([70, 1, 9, 33, 5, 150], left=9, right=5)
    assert relative_error(step(model, inputs), step_apart(reference, documents)) < 1e-4
    assert not warnings_in(caplog)


def test_with_inductors_kernels_under_autocast(device):
    model, reference, handle = compiled(falcon().to(device), backend="inductor", recompute_attention=True)
    with torch.autocast(device.type, torch.bfloat16):
        assert error(model, reference, {name: each.to(device) for name, each in batch().items()}) < 5e-2
    assert "its mixers run in segments" in str(handle)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_drops_what_the_forward_did(recompute):
    """The loss must change along the gradient as that gradient says."""
    model = adapted(falcon(), target_modules=["in_proj"], lora_dropout=0.5)
    model, _, handle = compiled(model, recompute_attention=recompute)
    trained, size = [each for each in model.parameters() if each.requires_grad], 0.05

    def seeded_step():
        torch.manual_seed(0)
        return step(model, batch())

    gradients = [each.clone() for each in seeded_step()[1:]]
    norm, losses = torch.nn.utils.get_total_norm(gradients).item(), []
    for factor in (1, -2):
        with torch.no_grad():
            torch._foreach_add_(trained, gradients, alpha=factor * size / norm)
        losses.append(seeded_step()[0].item())
    assert (losses[0] - losses[1]) / (2 * size) == pytest.approx(norm, rel=0.02)
    assert "its mixers run in segments" in str(handle)


def test_adapters_may_be_switched_before_the_backward():
    model = adapted(falcon(), **LORA)
    model.add_adapter("other", model.peft_config["default"])
    model.enable_input_require_grads()
    model, reference, handle = compiled(model.train())
    for each in (model, reference):
        loss = each(**batch()).loss
        each.set_adapter("other")
        for name, weight in each.named_parameters():
            weight.requires_grad_("lora" in name)
        loss.backward()
    assert relative_error(gradients_of(model), gradients_of(reference)) < 1e-4
    assert "its mixers run in segments" in str(handle)
    for each in (model, reference):
        each.zero_grad()
        each(**batch()).loss.backward()
    assert len(gradients_of(model)) == len(gradients_of(reference))
    assert relative_error(gradients_of(model), gradients_of(reference)) < 1e-4


def test_two_backwards_with_copies_of_the_saved_tensors():
    model, reference, handle = compiled(falcon())
    for each in (model, reference):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            loss = each(**batch()).loss
        gc.collect()
        loss.backward(retain_graph=True)
        loss.backward()
    assert relative_error(gradients_of(model), gradients_of(reference)) < 1e-4
    assert "its mixers run in segments" in str(handle)


@pytest.mark.slow
def test_the_peak_is_well_below_checkpointings_and_is_predicted():
    model, reference, handle = compiled(hybrid("falcon_h1"), chunk_tokens="auto")
    inputs = batch("none", 2048, rows=1)
    peak = peak_of(model, inputs)
    assert peak < 0.65 * peak_of(checkpointed(reference), inputs)
    assert handle.report().predicted_peak == pytest.approx(peak, rel=0.15)


def test_blocks_that_run_several_times_are_predicted():
    loops = {"n_recurrent_loops": 3}
    model, _, handle = compiled(tiny("dory", layers=None, **loops))
    peak = peak_of(model, batch())
    assert handle.report().predicted_peak == pytest.approx(peak, rel=0.15)
