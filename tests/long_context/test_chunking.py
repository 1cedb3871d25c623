import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.compiling import Partitioned, error_against_eager, gradients, relative_error
from support.decoders import Shape, build, shapes

import compat
from compat._graph import ops
from compat.long_context import plans
from compat.long_context._chunk.runtime import ChunkSize
from compat.long_context._chunk.sizing import Chunker


def chunk(tokens=4, **options):
    compat.apply("min_cut", min_sequence=8, chunk_tokens=tokens, **options)


@settings(max_examples=6)
@given(shapes, st.sampled_from([None, 4, 5]), st.booleans(), st.booleans())
@example(Shape(batch=3, sequence=17, kv_heads=1, parallel=True, tied=True, dropout=0.25), 4, True, True)
@example(Shape(batch=16, hidden=16, vocabulary=16, layer_norm=True, layers=1), 5, False, False)
def test_random_models_get_eagers_gradients(
    any_plan_gains, device, shape, tokens, recompute_attention, decompose
):
    chunk(tokens, recompute_attention=recompute_attention)
    model, inputs = build(shape, device)
    assert error_against_eager(Partitioned(model, decompose=decompose), model, inputs) <= 1e-5
    assert plans()[-1].chunk_tokens == tokens
    assert plans()[-1].extra_flops > 0


@settings(max_examples=6)
@given(shapes)
@example(Shape(batch=3, sequence=17, kv_heads=1, tied=True, shift_logits=True))
def test_one_chunk_of_all_tokens_gives_eagers_gradients(any_plan_gains, device, shape):
    chunk("auto")
    model, inputs = build(shape, device)
    with pytest.MonkeyPatch.context() as patch:
        whole = ChunkSize(32, may_be_whole=True)
        patch.setattr(Chunker, "_whole_where_free", lambda _, sizes: dict.fromkeys(sizes, whole))
        assert error_against_eager(Partitioned(model), model, inputs) <= 1e-5
    assert plans()[-1].chunk_tokens == shape.sequence


def test_every_matmul_is_chunked_when_all_sizes_equal_the_sequence(device):
    chunk()
    model, inputs = build(Shape(batch=2, sequence=16, hidden=16, vocabulary=16), device)
    compiled = Partitioned(model)
    assert error_against_eager(compiled, model, inputs) <= 1e-5
    outside = [node for module in (compiled.forward, compiled.backward) for node in module.graph.nodes]
    assert not [node for node in outside if ops.is_matmul(node)]
    assert sum("chunk_loop" in str(node.target) for node in compiled.forward.graph.nodes) == 3


def test_autocast(device):
    model, inputs = build(Shape(batch=2, layers=1), device)

    def loss(*inputs):
        with torch.autocast(device.type, torch.bfloat16):
            return model(*inputs)

    exact = gradients(model, inputs, model.parameters())
    eager = gradients(loss, inputs, model.parameters())
    chunk()
    chunked = gradients(Partitioned(loss), inputs, model.parameters())
    assert plans()[-1].chunk_tokens == 4
    assert relative_error(chunked, exact) <= 2 * relative_error(eager, exact)


def test_half_precision_weight_gradients_accumulate_in_fp32(device):
    chunk(1)
    layer = torch.nn.Linear(2, 2).to(device, torch.bfloat16)
    # A bf16 total would stop growing at 256.
    ones = torch.ones(1, 512, 2, device=device, dtype=torch.bfloat16)
    Partitioned(lambda x: (layer(x) * x).float().sum())(ones).backward()
    assert plans()[-1].chunk_tokens == 1
    assert [p.grad.unique().tolist() for p in layer.parameters()] == [[512], [512]]


def test_a_mutated_buffer_and_returned_activations(device):
    chunk()
    layer = torch.nn.Linear(4, 4).to(device)
    x = torch.randn(2, 16, 4, device=device)

    def step(x, total):
        hidden = layer(F.silu(layer(x) + total))
        total.add_(hidden.detach().sum((0, 1)))
        return hidden.square().mean(), hidden.transpose(0, 1)

    results = []
    for function in (Partitioned(step), step):
        total = torch.ones(4, device=device)
        loss, hidden = function(x, total)
        results.append([total, hidden, hidden.stride(), *torch.autograd.grad(loss, list(layer.parameters()))])
    assert plans()[-1].chunk_tokens == 4
    torch.testing.assert_close(*results)


def test_attentions_backward_by_heads_has_eagers_gradients(monkeypatch):
    on_the_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    monkeypatch.setattr(
        "compat.long_context._chunk.heads._LEAST_BYTES", {on_the_cpu.__name__.partition(".")[0]: 0}
    )
    weights = [torch.randn(16, width, requires_grad=True) for width in (32, 16, 16)]

    def loss(x):
        query, key, value = ((x @ each / 4).unflatten(-1, (-1, 8)).transpose(1, 2) for each in weights)
        key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return (mixed.transpose(1, 2).flatten(2) @ weights[0].T).square().mean()

    compat.apply("min_cut", min_sequence=1, chunk_tokens=16)
    compiled, inputs = Partitioned(loss), [torch.randn(2, 64, 16)]
    assert relative_error(gradients(compiled, inputs, weights), gradients(loss, inputs, weights)) < 1e-5
    assert len(compiled.backward.graph.find_nodes(op="call_function", target=on_the_cpu)) == 4
