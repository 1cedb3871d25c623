"""What a step peaks at, and what the report says of that."""

import gc

import pytest
import torch
from peak import peak_bytes
from support.compiling import relative_error
from support.one_line import (
    CPU,
    FUSED,
    checkpointed,
    compiled,
    peak_of,
    warnings_in,
)
from support.tiny_models import LAYERS, WIDTH, batch, error, step, tiny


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
    wide = checkpointed(tiny("llama", layers=40, vocab_size=8000, **FUSED).bfloat16())
    model, _, handle = compiled(wide, chunk_tokens="auto")
    for _ in range(2):
        step(model, batch("none", tokens=128, rows=1))
        assert "attention saved in 40 of 40" in str(handle)


def test_the_prediction_counts_both_gradients_of_a_tied_embedding():
    model, _, handle = compiled(tiny("llama", layers=1, vocab_size=50_000, tie_word_embeddings=True, **FUSED))
    peak = peak_of(model, batch("none", tokens=16, rows=1)) / 2**20
    predicted = handle.report().predicted_peak / 2**20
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


def test_chunks_follow_each_batch_and_not_the_first_ones():
    def peak_after(*sizes):
        torch.compiler.reset()
        model, _, _ = compiled(tiny("llama", layers=1, vocab_size=8192), chunk_tokens="auto")
        for rows, tokens in sizes:
            step(model, batch("right", tokens, rows))
        return peak_of(model, batch("right", 500, 8))

    assert peak_after((2, 90), (3, 150)) < 1.1 * peak_after((8, 480), (8, 490))


def test_the_report_says_unknown_and_claims_no_saving_that_did_not_happen():
    model, _, handle = compiled(tiny("llama", **FUSED))
    step(model, batch())
    report = handle.report()
    assert (report.blocks, report.unknown) == ({"attention saved": LAYERS}, ())
    assert report.saved_attention == pytest.approx(LAYERS * 2 * 96 * WIDTH * 4, rel=0.1)

    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    step(model, {"input_ids": batch()["input_ids"]}, lambda output: output.logits.sum())
    report = handle.report()
    assert report.blocks == {"checkpointed": 1, "attention saved": 1}
    assert (report.predicted_peak, report.unknown) == (None, ("LlamaDecoderLayer", "the head and its loss"))
    assert "no full logits" not in str(report) == str(handle)


def test_a_hybrid_peaks_no_higher_than_checkpointing_with_or_without_it():
    model, reference, _ = compiled(tiny("lfm2", layers=2))
    inputs = batch("right", tokens=512)
    assert error(model, checkpointed(reference), inputs) < 1e-5
    assert peak_of(model, inputs) <= peak_of(reference, inputs)
    assert peak_of(checkpointed(model), inputs) <= peak_of(reference, inputs)


def test_a_batch_with_a_dense_mask_leaves_the_plans_of_the_others_alone(caplog):
    model, _, handle = compiled(tiny("llama", **FUSED), peak_memory="1GiB")
    reports = []
    for kind in ("both", "both", "gaps", "both"):
        step(model, batch(kind))
        reports.append(handle.report())
    assert reports[3].predicted_peak == reports[1].predicted_peak
    assert reports[2].blocks == {"attention recomputed": 2}
    assert any("may be exceeded by a batch with a dense mask" in each for each in warnings_in(caplog))
