"""One graph serves every long length and batch size, in chunks."""

import json

import pytest
import torch
from llama import Config, Llama
from peak import peak_bytes
from support.compiling import Partitioned, error_against_eager
from support.processes import script

import compat
from compat.long_context import plans
from compat.long_context._chunk import bodies
from compat.long_context._chunk.runtime import ChunkSize, chunk_lengths

TINY = Config(layers=1, hidden=16, feed_forward=24, heads=2, kv_heads=1, vocabulary=32, sequence=128)


def batch(device, rows, tokens):
    return [torch.randint(TINY.vocabulary, (rows, tokens), device=device) for _ in "il"]


def test_short_batches_first_do_not_turn_off_the_saving(device):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    model, known = Llama(TINY).to(device), len(plans())
    compiled = Partitioned(model)
    for tokens in (9, 20, 31, 32, 33, 12, 128, 97):
        assert error_against_eager(compiled, model, batch(device, 2, tokens)) <= 1e-5
    assert [(plan.sequence, plan.chunk_tokens) for plan in plans()[known:]] == [
        (9, None),
        (20, None),
        (32, 8),
    ]


def test_labels_with_symbols_of_their_own_are_chunked_with_the_logits(device):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    model = Llama(TINY).to(device)
    compiled = Partitioned(model)
    for rows, tokens in [(3, 40), (2, 57), (5, 33)]:
        inputs = batch(device, rows, tokens)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, [0, 1])
        assert error_against_eager(compiled, model, inputs) <= 1e-5
    assert compiled.compilations == 1
    assert not compiled.whole_values(TINY.vocabulary, 3 * 40)


class PooledScores(torch.nn.Module):
    """Each token's best scores against the means of groups of tokens."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        keys = x[:, : x.shape[1] // 4 * 4].unflatten(1, (-1, 4)).mean(2).detach()
        scores = torch.bmm(self.layer(x), keys.mT).tanh()
        return scores.topk(min(keys.shape[1], 12), -1).values.square().sum() + self.layer(x).sin().sum()


@pytest.mark.every_release
def test_sizes_that_are_quotients_and_minima_of_the_length(device):
    compat.apply("min_cut", min_sequence=16, chunk_tokens=8)
    model, known = PooledScores().to(device), len(plans())
    compiled = torch.compile(model)
    for tokens in (101, 57, 64, 33):
        torch._dynamo.maybe_mark_dynamic(x := torch.randn(2, tokens, 4, device=device), 1)
        assert error_against_eager(compiled, model, [x]) <= 1e-5
    assert {plan.chunk_tokens for plan in plans()[known:]} == {8}
    (graphs := Partitioned(model, dynamic=True))(torch.randn(2, 101, 4, device=device))
    assert not graphs.forward.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default)


@pytest.mark.parametrize(
    ("span", "lengths", "chunked"),
    [
        ({}, (9, 40, 50), [None, 8]),
        ({"min": 4, "max": 128}, (9, 40, 50), [8]),
        ({"min": 4, "max": 128}, (40, 9), [8]),
        ({"min": 4, "max": 31}, (9, 31), [None]),
        ({"min": 32, "max": 128}, (40, 32), [8]),
    ],
)
def test_mark_dynamic_holds(device, span, lengths, chunked):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    layer, known = torch.nn.Linear(4, 4, device=device), len(plans())

    def loss(x):
        return layer(layer(x).tanh()).square().mean()

    compiled = Partitioned(loss)
    for tokens in lengths:
        torch._dynamo.mark_dynamic(x := torch.randn(2, tokens, 4, device=device), 1, **span)
        got, want = (torch.autograd.grad(function(x), layer.weight) for function in (compiled, loss))
        torch.testing.assert_close(got, want)
    assert [plan.chunk_tokens for plan in plans()[known:]] == chunked


def test_a_length_that_is_bounded_by_min_sequence_stays_symbolic(device):
    compat.apply("min_cut", min_sequence=TINY.sequence, chunk_tokens=8)
    model, inputs = Llama(TINY).to(device), batch(device, 2, TINY.sequence)
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 1)
    assert error_against_eager(Partitioned(model), model, inputs) <= 1e-5
    assert plans()[-1].chunk_tokens == 8


@pytest.mark.parametrize("multiple", [1, 16])
@pytest.mark.parametrize("size", [ChunkSize(1), ChunkSize(8), ChunkSize(8, 4), ChunkSize(4096)])
def test_chunks_cover_the_tokens(size, multiple):
    for tokens in range(2 * multiple, 300, multiple):
        lengths = chunk_lengths(tokens, size, multiple)
        assert sum(lengths) == tokens
        assert len(lengths) > 1
        assert all(length > 0 and length % multiple == 0 for length in lengths)


@pytest.mark.parametrize("size", [(33,), (47,), (64,), (64, 2), (101,), (4096,)], ids=str)
def test_long_chunks_start_at_aligned_tokens(size):
    for tokens in range(65, 600):
        *whole, last = chunk_lengths(tokens, ChunkSize(*size), multiple=1)
        assert {length % 16 for length in whole} == {0}
        assert 1 < last == tokens - sum(whole)


def test_resetting_the_compiler_forgets_the_bodies(device):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=8)
    Partitioned(Llama(TINY).to(device))(*batch(device, 1, 32))
    assert bodies.cache.variants.cache_info().currsize > 0
    torch.compiler.reset()
    assert bodies.cache.variants.cache_info().currsize == 0


LENGTHS = [40, 57, 100, 256, 300, 513, 12, 385, 1024, 777, 258, 640]
TRAIN = """
    import json, sys, torch, compat
    sys.path[:0] = {paths!r}
    from llama import Config, Llama
    from peak import peak_bytes
    from support.compiling import error_against_eager
    from torch._dynamo.utils import counters

    compat.apply_all()
    compat.apply("min_cut", min_sequence=256, chunk_tokens=32)
    device = torch.device({device!r})
    config = Config(layers=1, hidden=32, feed_forward=48, heads=2, kv_heads=2, vocabulary=2048, sequence=2048)
    torch.manual_seed(0)
    model = Llama(config).to(device)
    compiled, rows = torch.compile(model), []
    for tokens in {lengths}:
        inputs = [torch.randint(2048, (2, tokens), device=device) for _ in "il"]
        error = error_against_eager(compiled, model, inputs)
        compiled(*inputs).backward()  # a GPU's autograd thread may still hold the last call's gradients
        model.zero_grad()
        peak = peak_bytes(lambda: compiled(*inputs).backward(), device)
        model.zero_grad()
        compilations = counters["inductor"]["fxgraph_cache_miss"]
        rows.append([error, peak, counters["stats"]["unique_graphs"], compilations])
    print(json.dumps(rows))
"""


@pytest.mark.integration
@pytest.mark.every_release
def test_twelve_lengths_under_inductor_cold_and_warm(device, tmp_path, pytestconfig):
    paths = list(map(str, pytestconfig.getini("pythonpath")))
    source = TRAIN.format(paths=paths, device=device.type, lengths=LENGTHS)
    cold, warm = (list(zip(*json.loads(script(source, tmp_path).stdout), strict=True)) for _ in range(2))
    for errors, peaks, graphs, _ in (cold, warm):
        assert max(errors) <= 1e-5
        assert graphs[-1] == 3
        for tokens, peak in zip(LENGTHS, peaks, strict=True):
            logits_bytes = 2 * tokens * 2048 * 4
            assert (peak < logits_bytes) == (tokens >= 256)
    compilations = cold[3]
    # 513 tokens end in a chunk with as many rows as the model is wide, which torch tells apart from 2.15.
    for_a_square_chunk = int(torch.__version__ >= "2.15")
    assert compilations[LENGTHS.index(300)] == compilations[LENGTHS.index(256)] > 0
    assert compilations[-1] == compilations[LENGTHS.index(256)] + for_a_square_chunk
    assert warm[1] == cold[1]
    assert warm[3][-1] <= (2 if torch.__version__ < "2.8" else 0) < compilations[-1]


@pytest.mark.slow
@pytest.mark.parametrize("chunk_tokens", [256, "auto"])
def test_each_length_peaks_as_its_static_plan_does(device, chunk_tokens):
    compat.apply_all()
    compat.apply("min_cut", chunk_tokens=chunk_tokens)
    model = Llama(Config(layers=2, hidden=128, feed_forward=384, heads=2, kv_heads=2, sequence=2**14)).to(
        device
    )

    def peak(compiled, tokens):
        inputs = [torch.randint(2048, (1, tokens), device=device) for _ in "il"]
        compiled(*inputs).backward()
        model.zero_grad()
        return peak_bytes(lambda: compiled(*inputs).backward(), device)

    long = [5000, 4096, 4097, 4500, 6144, 7001, 8192, 5555, 4864, 10001]
    compiled = torch.compile(model)
    dynamic = [peak(compiled, tokens) for tokens in [100, 300, *long]][2:]
    for tokens, got in zip(long, dynamic, strict=True):
        torch.compiler.reset()
        static = peak(torch.compile(model, dynamic=False), tokens)
        print(f"{tokens} tokens: {got / 2**20:.1f} MiB, {got / static:.3f} times the static plan's")
        assert got <= 1.1 * static
