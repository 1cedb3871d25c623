import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch.utils.checkpoint import checkpoint

import compat


@torch.library.custom_op("compat_tests::untagged_dropout", mutates_args=())
def untagged_dropout(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
    return (torch.rand_like(x) >= dropout_p).to(x.dtype)


untagged_dropout.register_fake(lambda x, dropout_p: torch.empty_like(x))


def every_kind(x, weight):
    for draw in (torch.rand_like, torch.randn_like, lambda t: torch.bernoulli(torch.full_like(t, 0.9))):
        x = (x @ weight) * draw(x.detach())
    x = x * torch.randint(1, 4, x.shape, device=x.device) * torch.randperm(x.shape[1], device=x.device)
    x = torch.native_dropout(x @ weight, 0.25, True)[0]
    return F.dropout(x @ weight, 0.25) * untagged_dropout(x.detach(), 0.25)


def around_a_checkpoint(x, weight):
    x = F.dropout(x @ weight, 0.25)
    x = checkpoint(lambda t: F.dropout(t @ weight, 0.25), x, use_reentrant=False)
    return F.dropout(x @ weight, 0.25)


def attention_without_dropout(x, weight):
    heads = (x @ weight)[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads).sin()


def inputs(device):
    return torch.ones(32, 16, device=device, requires_grad=True), torch.eye(
        16, device=device, requires_grad=True
    )


def wrong_entries(function, device, budget, **options):
    """Each function scales its entries, so with ones and identities the gradient equals the output."""
    x, weight = inputs(device)
    with config.patch(activation_memory_budget=budget):
        y = torch.compile(function, fullgraph=True, **options)(x, weight)
        y.sum().backward()
    assert y.count_nonzero() > 0
    return int((~torch.isclose(y, x.grad)).sum())


def compile_recording(function, graphs):
    def record(graph, example_inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=partitioners.min_cut_rematerialization_partition)
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("budget", [0.0, 0.05, 0.3])
def test_gradients_equal_eagers(budget, device):
    compat.apply("budget_rng", strict=True)
    results = []
    for function in (every_kind, torch.compile(every_kind, backend="aot_eager", fullgraph=True)):
        x, weight = inputs(device)
        torch.manual_seed(0)
        with config.patch(activation_memory_budget=budget):
            function(x, weight).square().sum().backward()
        results.append((x.grad, weight.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-2)


def test_stock_redraws_in_the_function_that_the_tests_use(device):
    assert wrong_entries(every_kind, device, 0.0, backend="aot_eager") > 0


def test_dynamic_shapes_and_decompositions(device):
    compat.apply("budget_rng", strict=True)
    assert wrong_entries(every_kind, device, 0.0, backend="aot_eager_decomp_partition", dynamic=True) == 0


@pytest.mark.skipif(not torch.cuda.is_available() and compat.torch_matches("<2.7"), reason="needs CUDA there")
def test_beside_a_checkpointed_region(device):
    compat.apply("budget_rng", strict=True)
    assert wrong_entries(around_a_checkpoint, device, 0.0, backend="aot_eager") == 0


@pytest.mark.skipif(compat.torch_matches("<2.8"), reason="no nested_compile_region")
def test_inside_a_subgraph(device):
    compat.apply("budget_rng", strict=True)
    region = torch.compiler.nested_compile_region(lambda x, weight: F.dropout(x @ weight, 0.5))
    assert wrong_entries(lambda x, weight: region(x, weight) * 2, device, 0.0, backend="aot_eager") == 0


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_fused_attention_is_saved_only_if_it_drops_out(dropout_p):
    def attend(x):
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        return kernel(x, x, x, None, True, dropout_p)[0].sin()

    compat.apply("budget_rng", strict=True)
    graphs = []
    with config.patch(activation_memory_budget=0.0):
        # CUDA's kernel can be traced on meta tensors.
        x = torch.ones(1, 2, 8, 8, device="meta", requires_grad=True)
        compile_recording(attend, graphs)(x).sum().backward()
    assert ("aten._scaled_dot_product_efficient_attention.default" in graphs[1]) == (dropout_p == 0)


def test_holds_when_the_solver_recomputes_everything(device, monkeypatch):
    compat.apply("budget_rng", strict=True)
    monkeypatch.setattr(partitioners, "solve_min_cut", lambda graph, node_info, *_: (node_info.inputs, set()))
    assert wrong_entries(every_kind, device, 1.0, backend="aot_eager") == 0


@pytest.mark.parametrize(
    ("function", "budget"), [(attention_without_dropout, 0.0), (around_a_checkpoint, 1.0)]
)
def test_a_choice_that_redraws_nothing_is_unchanged(function, budget, device):
    def graphs():
        recorded = []
        with config.patch(activation_memory_budget=budget):
            compile_recording(function, recorded)(*inputs(device)).sum().backward()
        return recorded

    stock = graphs()
    compat.apply("budget_rng", strict=True)
    assert len(stock) == 2
    assert graphs() == stock


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.0, 0.1])
@pytest.mark.parametrize("function", [every_kind, around_a_checkpoint])
def test_inductor(function, budget, device):
    compat.apply("budget_rng", strict=True)
    assert wrong_entries(function, device, budget) == 0
