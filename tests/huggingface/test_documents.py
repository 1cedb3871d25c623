"""Packed documents against the same documents run apart."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.compiling import relative_error
from support.one_line import (
    adapted,
    compiled,
    on_the_floor,
    packed,
    step_apart,
    warnings_in,
)
from support.tiny_models import VOCABULARY, batch, error, step, tiny
from support.unusual_families import BUILDERS

LENGTHS = [41, 1, 50, 7]


def logits_apart(model, documents):
    return torch.cat([model(input_ids=each["input_ids"]).logits for each in documents], dim=1)


@pytest.mark.every_release
@pytest.mark.parametrize("prepare", [compiled, on_the_floor])
def test_a_mask_of_ones_padding_and_a_cache_change_nothing(prepare):
    model, reference, handle = prepare(tiny("llama", layers=1))
    for left, right, extra in [(0, 0, {}), (9, 5, {}), (0, 0, {"attention_mask": None, "use_cache": True})]:
        inputs, documents = packed(LENGTHS, left, right)
        assert relative_error(step(model, inputs | extra), step_apart(reference, documents)) < 1e-5
    assert "packed documents are kept apart" in str(handle)


@pytest.mark.parametrize(
    ("family", "attention", "first"),
    [
        ("llama", "eager", 0),
        ("gemma3_text", "sdpa", 0),
        ("llama4_text", "sdpa", 0),
        ("gpt2", "sdpa", 0),
        ("roberta", "sdpa", 2),
    ],
)
def test_evaluation_and_no_grad_agree_with_training(family, attention, first):
    model, reference, _ = on_the_floor(tiny(family, attention=attention))
    inputs, documents = packed(LENGTHS, left=9, right=5, first=first)
    del inputs["labels"]
    want = logits_apart(reference, documents)
    for is_training, has_gradients in [(True, True), (True, False), (False, False)]:
        with torch.set_grad_enabled(has_gradients):
            got = model.train(is_training)(**inputs).logits[:, 9:-5]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_mask", [False, True])
def test_no_document_is_inferred_from_padding_or_from_another_jump(has_mask):
    model, reference, handle = compiled(tiny("llama", layers=1))
    inputs = batch("both" if has_mask else "none")
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0) * inputs["attention_mask"]
    positions[:, 30:50] += 100
    inputs |= {"position_ids": positions} | ({} if has_mask else {"attention_mask": None})
    assert error(model, reference, inputs) < 1e-5
    assert "packed" not in str(handle)


def with_an_image():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=2)
    inputs = batch("none", tokens=40, rows=1)
    inputs["input_ids"][0, :4] = 2
    inputs |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 2).int()
    return transformers.Qwen2VLForConditionalGeneration(config).train(), inputs


def test_the_axes_of_an_image_start_no_document_and_the_texts_axis_does():
    model, inputs = with_an_image()
    model, reference, handle = compiled(model)
    assert error(model, reference, inputs) < 1e-5
    assert "the inputs that are not text" in handle.report().unknown

    axes = reference.model.get_rope_index(**inputs)[0]
    assert (axes[:, 0, 1:] == 0).any()
    positions = torch.cat([torch.arange(40).view(1, 1, 40), axes])
    twice = {name: torch.cat([each] * 2, dim=int(each.shape == (1, 40))) for name, each in inputs.items()}
    got = model(**twice, position_ids=positions.repeat(1, 1, 2)).logits
    torch.testing.assert_close(got, reference(**inputs).logits.repeat(1, 2, 1), rtol=1e-4, atol=1e-4)


def test_both_passes_of_a_dpo_step_agree():
    def loss(model, logits_of):
        with torch.no_grad(), model.disable_adapter():
            frozen = logits_of(model).log_softmax(-1)
        ratios = (logits_of(model).log_softmax(-1) - frozen).gather(2, inputs["input_ids"][..., None])
        chosen, rejected = (each.sum() for each in ratios.split([40, 56], 1))
        found = -F.logsigmoid(0.1 * (chosen - rejected))
        return [
            found,
            *torch.autograd.grad(found, [each for each in model.parameters() if each.requires_grad]),
        ]

    inputs, documents = packed([40, 56])
    del inputs["labels"]
    model, reference, _ = compiled(adapted(tiny("llama")))
    got = loss(model, lambda model: model(**inputs).logits)
    assert relative_error(got, loss(reference, lambda model: logits_apart(model, documents))) < 1e-4


def test_flash_attention_is_given_the_documents_of_padded_rows():
    """With a function that reads those arguments as FlashAttention's does."""

    def attention(module, query, key, value, mask, scaling, cu_seq_lens_q, **kwargs):
        assert (mask, kwargs["max_length_q"]) == (None, max(LENGTHS))
        parts = (
            each.transpose(1, 2).flatten(0, 1).split(cu_seq_lens_q.diff().tolist())
            for each in (query, key, value)
        )
        options = {"is_causal": True, "scale": scaling, "enable_gqa": True}
        results = [
            F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in operands), **options)
            for operands in zip(*parts, strict=True)
        ]
        return torch.cat(results, dim=1).transpose(0, 1).unflatten(0, (len(query), -1)), None

    transformers.AttentionInterface.register("like_flash", attention)
    model, reference, _ = on_the_floor(tiny("llama", layers=1))
    model.config._attn_implementation_internal = "like_flash"
    inputs, documents = packed(LENGTHS, left=9, right=5)
    inputs = {name: each.repeat(2, 1) for name, each in inputs.items()}
    assert relative_error(step(model, inputs), step_apart(reference, documents)) < 1e-5


def test_an_attention_of_the_users_that_takes_no_mask_is_left_to_it(caplog):
    sdpa = transformers.integrations.sdpa_attention.sdpa_attention_forward
    transformers.AttentionInterface.register("own", sdpa)
    model, reference, _ = on_the_floor(tiny("llama", layers=1, attention="own"))
    assert error(model, reference, packed(LENGTHS)[0]) < 1e-5
    assert any("it must keep packed documents apart" in each for each in warnings_in(caplog))


@pytest.mark.parametrize(
    ("family", "budget"), [("deepseek_v32", "index_topk"), ("qwen4_text", "indexer_budget")]
)
def test_a_model_that_selects_its_keys_is_given_the_boundaries_of_one_row(family, budget):
    pytest.importorskip("transformers", minversion="5.27")
    model, reference, _ = on_the_floor(tiny(family, **{budget: 64}))
    inputs, documents = packed(LENGTHS, left=9, right=5)
    want = step_apart(reference, documents)
    assert relative_error(step(model, inputs), want) < 1e-5
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs).loss, want[0])
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        model(**{name: each.repeat(2, 1) for name, each in inputs.items()})


@pytest.mark.parametrize("family", ["kolibri1_1", "cpmant"])
def test_documents_that_would_see_each_other_are_refused(family):
    pytest.importorskip("transformers", minversion="5.27")
    model, _, _ = on_the_floor(tiny(family))
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        model(**packed(LENGTHS)[0])


def test_a_drafter_refuses_documents():
    pytest.importorskip("transformers", minversion="5.27")
    model, inputs = BUILDERS["gemma4_assistant"]()
    on_the_floor(model)
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        model(**inputs, position_ids=batch("packed")["position_ids"])


def test_a_model_with_a_row_for_each_codebook_keeps_documents_apart():
    model, inputs = BUILDERS["musicgen"]()
    on_the_floor(model)
    inputs["position_ids"], others = batch("packed")["position_ids"], inputs["input_ids"].clone()
    others[:, :45] = 3
    one, other = (
        model(**inputs | {"input_ids": ids}).logits[:, 45:] for ids in (inputs["input_ids"], others)
    )
    torch.testing.assert_close(one, other)


def test_the_work_for_a_mask_grows_linearly_with_the_documents():
    def entries(count):
        inputs, _ = packed([48] * count)
        with torch.profiler.profile(record_shapes=True) as profile:
            model.model(**inputs | {"attention_mask": None})
        shapes = [
            shape
            for event in profile.events()
            if event.name == "aten::argmax"
            for shape in event.input_shapes
        ]
        return sum(torch.Size(shape).numel() for shape in shapes)

    model, _, _ = on_the_floor(tiny("llama", layers=1))
    assert 5 < entries(400) / entries(40) < 12
