"""A plan is kept only where it gains, and an option that is not met is warned of."""

import logging.handlers

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama import Config, Llama
from support.compiling import Partitioned
from support.ranks import rank_device, run_ranks
from torch import nn

import compat
from compat.long_context import plans

SMALL = Config(layers=2, hidden=32, feed_forward=96, heads=2, kv_heads=2, vocabulary=128, sequence=64)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def x(device):
    return torch.randn(1, 64, 8, device=device)


def head_and_loss(x):
    head = nn.Linear(8, 128, bias=False, device=x.device)
    labels = torch.zeros(64, dtype=torch.long, device=x.device)
    return lambda x: F.cross_entropy(head(x.flatten(0, 1)), labels)


def test_a_lone_head_is_left_to_torch_with_the_reason(x, caplog):
    compat.apply("min_cut", min_sequence=64)
    Partitioned(head_and_loss(x))(x)
    plan = plans()[-1]
    assert (plan.sequence, plan.strategy, plan.extra_flops) == (64, "stock", 0)
    assert "no clear gain" in str(plan)
    assert "largest at the peak: logits" in str(plan)
    assert warnings(caplog) == []


def test_the_head_of_a_model_is_not_recomputed(device):
    compat.apply("min_cut", min_sequence=64)
    compiled, ids = Partitioned(Llama(SMALL).to(device)), torch.zeros(1, 64, dtype=torch.long, device=device)
    compiled(ids, ids)
    products = compiled.backward.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    shapes = [node.meta["val"].shape for node in products]
    assert (64, SMALL.feed_forward) in shapes
    assert (64, SMALL.vocabulary) not in shapes


@pytest.mark.parametrize("auxiliary_loss", [False, True])
def test_a_block_alone_gains_by_what_it_holds(x, auxiliary_loss):
    compat.apply("min_cut", min_sequence=64)
    up, down = (nn.Linear(*widths, bias=False, device=x.device) for widths in [(8, 64), (64, 8)])

    def block(x):
        result = x + down(up(x).tanh())
        return (result, x.square().mean()) if auxiliary_loss else result

    Partitioned(block)(x.requires_grad_())
    assert (plans()[-1].strategy, plans()[-1].saved) == ("recompute", {})


def test_a_block_that_would_hold_as_much_is_left_to_torch(x):
    compat.apply("min_cut", min_sequence=64)
    Partitioned(nn.Linear(8, 8, device=x.device))(x)
    assert plans()[-1].strategy == "stock"
    assert "would still hold" in str(plans()[-1])


@pytest.mark.parametrize("shared", [False, True], ids=["broadcast", "shared"])
def test_a_mask_is_saved_once_and_named(any_plan_gains, device, shared):
    compat.apply("min_cut", min_sequence=64)
    weight = torch.randn(8, 8, device=device, requires_grad=True)

    def model(x, keep):
        mask = torch.where(keep[:, None] & keep, 0.0, -1e4)[None, None]
        for _ in range(1 + shared):
            x = x + F.scaled_dot_product_attention(
                *[x @ weight] * 3, mask if shared else mask.expand(1, 2, -1, -1)
            )
        return x.sum()

    compiled = Partitioned(model)
    compiled(torch.randn(1, 2, 64, 8, device=device), torch.ones(64, dtype=torch.bool, device=device))
    assert (plans()[-1].saved["where"], compiled.count("where")) == (64 * 64 * 4, 0)
    assert plans()[-1].at_peak["a dense mask"] == 64 * 64 * 4


def test_a_lone_head_is_chunked(x, caplog):
    compat.apply("min_cut", min_sequence=64, chunk_tokens=8)
    Partitioned(head_and_loss(x))(x)
    assert (plans()[-1].chunk_tokens, warnings(caplog)) == (8, [])


@pytest.mark.parametrize("option", [{"chunk_tokens": 8}, {"recompute_attention": True}])
@pytest.mark.parametrize(("shape", "cause"), [((1, 32, 8), "shorter than"), ((64, 8, 8), "no sequence")])
def test_an_ignored_option_is_warned_of_once(device, caplog, option, shape, cause):
    compat.apply("min_cut", min_sequence=64, **option)
    x = torch.randn(shape, device=device, requires_grad=True)
    Partitioned(torch.sin)(x)
    assert warnings(caplog) == []
    layer = nn.Linear(8, 8, device=device) if cause == "shorter than" else nn.Conv1d(8, 8, 1, device=device)
    for _ in range(2):
        Partitioned(layer)(x)
    assert [cause in warning for warning in warnings(caplog)] == [True]


def test_a_limit_is_not_promised_beside_an_unknown_workspace(x, caplog):
    compat.apply("min_cut", min_sequence=64, peak_memory="1GiB")
    linear, convolution = nn.Linear(8, 8, device=x.device), nn.Conv1d(8, 8, 31, device=x.device)
    Partitioned(linear)(x)
    assert warnings(caplog) == []
    Partitioned(lambda x: convolution(linear(x).mT).sum())(x)
    assert ["workspace of convolution" in warning for warning in warnings(caplog)] == [True]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_nor_beside_sizes_that_depend_on_data(x, caplog):
    compat.apply("min_cut", min_sequence=64, peak_memory="1GiB")
    linear = nn.Linear(8, 8, device=x.device)
    Partitioned(lambda x: linear(x)[0][x[0, :, 0] > 0].sin().sum(), decompose=False)(x)
    assert ["sizes that depend on data" in warning for warning in warnings(caplog)] == [True]


def plans_under_ddp():
    compat.apply("min_cut", min_sequence=2048)
    logging.getLogger("compat").addHandler(warned := logging.handlers.BufferingHandler(100))
    config = Config(layers=3, hidden=128, feed_forward=512, vocabulary=128, sequence=2048)
    ids, found = torch.zeros(1, 2048, dtype=torch.long, device=rank_device()), []
    for torch._dynamo.config.optimize_ddp in (True, False):
        torch.compiler.reset()
        model = nn.parallel.DistributedDataParallel(Llama(config).to(rank_device()), bucket_cap_mb=1)
        known = len(plans())
        torch.compile(model, backend="aot_eager")(ids, ids)
        found.append(plans()[known:])
    return *found, [record.getMessage() for record in warned.buffer]


@pytest.mark.integration
@pytest.mark.every_release
def test_a_graph_that_ddp_has_cut_is_warned_of_once_with_the_remedy():
    ((cut, whole, warned),) = run_ranks(plans_under_ddp, world=1)
    assert len(cut) > 1
    assert all("optimize_ddp = False" in str(plan) for plan in cut if plan.sequence)
    assert ["optimize_ddp = False" in warning for warning in warned] == [True]
    assert [(plan.strategy, plan.fallbacks) for plan in whole] == [("recompute", ())]


def plan_with_synced_decisions():
    compat.apply("min_cut", min_sequence=64)
    torch._functorch.config._sync_decision_cross_ranks = True
    weight = torch.randn(8, 64, device=rank_device(), requires_grad=True)

    def block(x):
        x = dist._functional_collectives.all_reduce(x, "sum", dist.group.WORLD)
        return (x @ weight).tanh() @ weight.T

    def gather(*args, original=dist.all_gather_object, **kwargs):
        held_the_gil.add(torch._C._dispatch_tls_is_dispatch_key_included("PythonDispatcher"))
        original(*args, **kwargs)

    held_the_gil, dist.all_gather_object = set(), gather
    torch.compile(block, backend="aot_eager")(torch.ones(1, 64, 8, device=rank_device())).sum().backward()
    return plans()[-1].strategy, held_the_gil


@pytest.mark.integration
@pytest.mark.skipif(compat.torch_matches("<2.9"), reason="torch has no such setting")
def test_ranks_that_sync_their_decisions_get_a_plan_and_cannot_deadlock():
    assert run_ranks(plan_with_synced_decisions) == [("recompute", {False})] * 2
