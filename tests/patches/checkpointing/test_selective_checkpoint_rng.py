import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import compat
from compat._engine.outcomes import what_mattered

aten = torch.ops.aten
NAME = "selective_checkpoint_rng"


@torch.library.custom_op("compat_tests::untagged_noise", mutates_args=())
def untagged_noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


def block(x):
    for _ in range(2):
        x = x * torch.randn_like(x) + torch.rand(x.shape, device=x.device) * untagged_noise(x.detach())
        x = F.dropout(x.sin(), 0.5)
    return x


def selectively(function, saved, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return lambda x: checkpoint(function, x, use_reentrant=False, context_fn=contexts, **options)


def step(function, device):
    """The result, the gradient, and the numbers that the job would draw next."""
    torch.manual_seed(0)
    x = torch.ones(64, device=device, requires_grad=True)
    y = function(x)
    return y, torch.autograd.grad(y.sum(), x), torch.rand(4, device=device)


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)


@pytest.mark.parametrize(
    "saved",
    [aten.randn_like.default, aten.rand.default, torch.ops.compat_tests.untagged_noise.default],
    ids=str,
)
def test_equals_no_checkpoint(saved, device):
    torch.testing.assert_close(step(selectively(block, [saved]), device), step(block, device), rtol=0, atol=0)
    assert what_mattered(NAME)


def test_nested_in_another_checkpoint(device):
    def outer(x):
        return F.dropout(selectively(block, [aten.rand.default])(x), 0.5)

    got = step(selectively(outer, [aten.randn_like.default]), device)
    torch.testing.assert_close(got, step(lambda x: F.dropout(block(x), 0.5), device))


def test_a_generator_that_the_block_seeds(device):
    generator = torch.Generator(device)

    def seeded(x):
        generator.manual_seed(1)
        x = x * torch.randn(64, generator=generator, device=device)
        return x * torch.rand(64, generator=generator, device=device)

    torch.testing.assert_close(
        step(selectively(seeded, [aten.randn.generator]), device), step(seeded, device)
    )


@pytest.mark.parametrize(
    ("saved", "options"), [([aten.sin.default], {}), ([aten.rand.default], {"preserve_rng_state": False})]
)
def test_as_in_stock_if_no_draw_is_skipped_or_nothing_is_rewound(saved, options, device):
    patched = step(selectively(block, saved, **options), device)
    assert not what_mattered(NAME)
    compat.revert_all()
    torch.testing.assert_close(patched, step(selectively(block, saved, **options), device), rtol=0, atol=0)


def test_dynamo_compiles_none_of_our_frames(device):
    graphs = []

    def with_a_break(x):
        x = x * torch.randn_like(x)
        torch._dynamo.graph_break()
        return F.dropout(x, 0.5)

    def frames():
        torch.compiler.reset()
        graphs.clear()
        torch._dynamo.utils.counters.clear()
        backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
        result = step(
            selectively(torch.compile(with_a_break, backend=backend), [aten.randn_like.default]), device
        )
        return result, (len(graphs), torch._dynamo.utils.counters["frames"]["total"])

    got, count = frames()
    torch.testing.assert_close(got, step(with_a_break, device))
    compat.revert_all()
    assert count == frames()[1]


def test_inside_a_compiled_graph_it_is_as_in_stock(device):
    def compiled():
        torch.compiler.reset()
        noisy = selectively(lambda x: (x * torch.randn_like(x)).sin(), [aten.randn_like.default])
        return step(torch.compile(noisy, backend="aot_eager", fullgraph=True), device)

    patched = compiled()
    compat.revert_all()
    torch.testing.assert_close(patched, compiled(), rtol=0, atol=0)
