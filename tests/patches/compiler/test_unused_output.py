import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.ranks import rank_device, run_ranks
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import compat
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu


@pytest.fixture(autouse=True)
def patched():
    compat.apply("unused_output", strict=True)


class Counting:
    def __init__(self):
        self.backwards = 0
        self.backend = aot_autograd(fw_compiler=boxed_nop, bw_compiler=self.compile_backward)

    def compile_backward(self, graph, inputs):
        self.backwards += 1
        return boxed_nop(graph, inputs)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class AttachLoss(torch.autograd.Function):
    """As mixtures of experts do, it gives a loss a gradient that comes from no tangent."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Model(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.body, self.head, self.spare = (nn.Linear(4, 4) for _ in range(3))
        self.table, self.extra = nn.Embedding(3, 4), extra

    def forward(self, x):
        hidden = self.body(x)
        logits = self.head(Double.apply(checkpoint(torch.tanh, hidden, use_reentrant=False)))
        return F.cross_entropy(logits, x.softmax(-1)), self.extra(self, hidden, logits)


def attention(model, hidden, logits):
    heads = model.spare(hidden)[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads)


EXTRAS = {
    "head": lambda model, hidden, logits: model.spare(hidden),
    "root of zero": lambda model, hidden, logits: (hidden - hidden.detach()).square().mean().sqrt(),
    "overflow": lambda model, hidden, logits: (1e3 * logits.abs()).exp(),
    "mean of nothing": lambda model, hidden, logits: hidden.sum() / (hidden > 99).sum(),
    "entropy": lambda model, hidden, logits: (logits * 0).log() * model.spare(hidden),
    "rows": lambda model, hidden, logits: model.spare(hidden)[1:, torch.tensor([0, 0, 2])].relu(),
    "lookup": lambda model, hidden, logits: model.table((hidden > 0).long()),
    "joined": lambda model, hidden, logits: torch.cat([model.spare(hidden), logits]).log_softmax(0),
    "view": lambda model, hidden, logits: model.spare(hidden).t(),
    "attention": attention,
}


def gradients(run, model, x, loss=lambda results: results[0]):
    model.zero_grad()
    loss(run(x)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_as_eager(compiled, model, x, **options):
    torch.testing.assert_close(
        gradients(compiled, model, x, **options), gradients(model, model, x, **options)
    )


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("extra", EXTRAS)
def test_gradients_are_eagers(extra, backend, device):
    model = Model(EXTRAS[extra]).to(device)
    assert_as_eager(
        torch.compile(model, backend=backend, fullgraph=True), model, torch.rand(3, 4, device=device)
    )


def root_of_zero(x):
    return (x - x.detach()).square().mean().sqrt()


def test_under_inductor(device):
    model = Model(lambda model, hidden, logits: root_of_zero(model.spare(hidden))).to(device)
    compiled = torch.compile(model, dynamic=True)
    for rows in (3, 5):
        assert_as_eager(compiled, model, torch.rand(rows, 4, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_from_the_disk_cache(dynamic):
    def step(x, head):
        return (x - 1).square().sum(), (x * head).square().mean().sqrt()

    with torch._functorch.config.patch(enable_autograd_cache=True):
        for uses_both in (True, False):
            torch.compiler.reset()
            hits = counters["aot_autograd"]["autograd_cache_hit"]
            x, head = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
            loss, size = torch.compile(step, dynamic=dynamic)(x, head)
            (loss + size if uses_both else loss).backward()
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    assert (x.grad.tolist(), head.grad) == ([-2, -2], None)


def test_one_more_backward_serves_every_choice_of_heads_and_length():
    heads, counting = nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), Counting()

    def run(x):
        return [head(heads[0](x)).square().mean() for head in heads[1:]]

    compiled = torch.compile(run, backend=counting.backend, dynamic=True)
    for rows, used in enumerate(itertools.product([True, False], repeat=3), start=5):
        if any(used):
            x, loss = torch.rand(rows, 4), lambda results, used=used: sum(itertools.compress(results, used))
            torch.testing.assert_close(gradients(compiled, heads, x, loss), gradients(run, heads, x, loss))
    assert counting.backwards == 2


@pytest.mark.parametrize(
    ("extra", "loss"),
    [
        (lambda model, hidden, logits: (logits, hidden.t(), hidden.sum()), lambda results: results[0]),
        (EXTRAS["head"], lambda results: results[0] + results[1].sum()),
    ],
    ids=["harmless", "used"],
)
def test_a_healthy_job_runs_torchs_own_backward(extra, loss, caplog):
    model, counting, x = Model(extra), Counting(), torch.rand(3, 4)
    got = gradients(torch.compile(model, backend=counting.backend), model, x, loss)
    assert (counting.backwards, caplog.text) == (1, "")
    compat.revert_all()
    torch.compiler.reset()
    want = gradients(torch.compile(model, backend="aot_eager"), model, x, loss)
    used = [name for name in want if got[name] is not None or want[name] is not None]
    torch.testing.assert_close([got[name] for name in used], [want[name] for name in used], rtol=0, atol=0)


def test_a_gradient_that_needs_no_tangent_is_kept():
    def extra(model, hidden, logits):
        return model.spare(hidden.detach())

    model = Model(extra)

    def run(x):
        loss, scores = model(x)
        return AttachLoss.apply(loss, scores.square().sum()), scores

    got, want = (
        gradients(f, model, torch.ones(3, 4)) for f in (torch.compile(run, backend="aot_eager"), run)
    )
    assert want["spare.bias"].abs().sum() > 0
    torch.testing.assert_close(got, want)


def test_across_graph_breaks_and_hooks():
    def extra(model, hidden, logits):
        scores = model.spare(hidden)
        torch._dynamo.graph_break()
        return (scores * 0).sqrt()

    model = Model(extra)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))
    assert_as_eager(torch.compile(model, backend="aot_eager"), model, torch.rand(3, 4))


HOOKS = {
    "tensor": lambda layer, hidden, look: hidden.register_hook(look),
    "node": lambda layer, hidden, look: hidden.grad_fn.register_prehook(lambda given: look(given[0])),
    "accumulator": lambda layer, hidden, look: torch.autograd.graph.get_gradient_edge(
        layer.bias
    ).node.register_hook(lambda *_: look(layer.bias.grad)),
    "several": lambda layer, hidden, look: torch.autograd.graph.register_multi_grad_hook(
        [layer.bias], lambda given: look(given[0])
    ),
}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_behind_an_unused_result_still_gets_zeros(hook):
    layer, x, head, seen = nn.Linear(2, 2), *(torch.ones(2, requires_grad=True) for _ in range(2)), []
    hidden = layer(torch.ones(2))
    loss, _ = torch.compile(lambda x, y, head: (x.sin().sum(), y * head), backend="aot_eager")(
        x, hidden * 2, head
    )
    hook(layer, hidden, lambda gradient: seen.append(gradient.tolist()))
    loss.backward()
    assert (seen, head.grad) == ([[0, 0]], None)


def test_a_derivative_that_is_zero_still_gives_a_gradient():
    weight, x = (torch.ones(2, requires_grad=True) for _ in range(2))
    loss, _ = torch.compile(lambda w, x: ((w.sign() * x).sum(), w.sin()), backend="aot_eager")(weight, x)
    assert torch.autograd.grad(loss, weight)[0].tolist() == [0, 0]


def test_a_retained_graph_serves_one_result_after_the_other():
    model = Model(EXTRAS["head"])

    def one_by_one(run):
        results, parameters = run(torch.ones(3, 4)), list(model.parameters())
        return [
            torch.autograd.grad(x.sum(), parameters, retain_graph=True, allow_unused=True) for x in results
        ]

    torch.testing.assert_close(one_by_one(torch.compile(model, backend="aot_eager")), one_by_one(model))


def test_tensor_subclasses():
    def step(pair, head, x):
        return pair * 2, (x * pair.a).sum(), (x * 0).sqrt() * pair.b.detach().sum(), (head * 3).a

    def run(function):
        pair, head = (TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_() for _ in range(2))
        x = torch.ones(2, requires_grad=True)
        doubled, total, *_ = function(pair, head, x)
        torch.autograd.backward([doubled, total], [TwoTensor(torch.ones(2), torch.ones(2)), None])
        return pair.grad.a, head.grad, x.grad

    torch.testing.assert_close(run(torch.compile(step, backend="aot_eager")), run(step))


@pytest.mark.parametrize("extra", ["head", "root of zero"])
def test_compiled_autograd(extra):
    model, counter = Model(EXTRAS[extra]), CompileCounter()
    compiled, x = torch.compile(model, backend="aot_eager"), torch.rand(3, 4)
    want = copy.deepcopy(gradients(model, model, x))
    for _ in range(2):
        model.zero_grad()
        loss, _ = compiled(x)
        with compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            loss.backward()
        torch.testing.assert_close({name: value.grad for name, value in model.named_parameters()}, want)
    assert counter.frame_count == 1


def test_inside_the_loops_of_min_cut(any_plan_gains):
    compat.apply("min_cut", min_sequence=32, chunk_tokens=16)
    model = nn.ModuleList([nn.Linear(8, 64), nn.Linear(64, 8), nn.Linear(64, 8)])

    def run(x):
        wide = F.silu(model[0](x))
        return model[1](wide).square().mean(), root_of_zero(model[2](wide))

    compiled = torch.compile(run, backend="aot_eager_decomp_partition")
    x = torch.rand(1, 64, 8)
    torch.testing.assert_close(gradients(compiled, model, x), gradients(run, model, x))
    assert compat.long_context.plans()[-1].chunk_tokens


def with_cond(model, hidden, logits):
    return root_of_zero(hidden) + torch.cond(hidden.sum() > 0, torch.sin, torch.cos, (logits,)).sum().detach()


def with_unknown_size(model, hidden, logits):
    return root_of_zero(hidden[hidden[:, 0] > -99])


def with_dropout(model, hidden, logits):
    return root_of_zero(checkpoint(lambda x: F.dropout(x).sin(), hidden, use_reentrant=False))


@pytest.mark.parametrize("extra", [with_cond, with_unknown_size, with_dropout])
def test_other_kinds_of_graph(extra):
    model = Model(extra)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_eager(torch.compile(model, backend="aot_eager"), model, torch.rand(3, 4))


def train_under_ddp():
    compat.apply_all()
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Model(lambda model, hidden, logits: root_of_zero(model.spare(hidden)))
        del model.table
        reference, batches = copy.deepcopy(model), torch.rand(2, 3, 4)
        compiled = torch.compile(DistributedDataParallel(model, **options), backend="aot_eager")
        want = gradients(reference, reference, batches.flatten(0, 1))
        for _ in range(3):
            for name, got in gradients(compiled, model, batches[torch.distributed.get_rank()]).items():
                if want[name] is None:
                    assert got is None or not got.any()
                else:
                    torch.testing.assert_close(got, want[name])


def test_ddp_waits_for_no_gradient_that_never_comes():
    run_ranks(train_under_ddp)


class Heads(nn.Sequential):
    @torch.compile(backend="aot_eager")
    def forward(self, x):
        return [head(x) for head in self]


def train_one_head_on_each_rank():
    """Returns each parameter's gradient, or None, where the job reduces them itself and under FSDP2."""
    compat.apply_all()
    let_fsdp_run_on_cpu()
    found = []
    for is_sharded in (False, True):
        torch.compiler.reset()
        heads = Heads(*(nn.Linear(1, 1, bias=False) for _ in range(3))).to(rank_device())
        if is_sharded:
            fully_shard(heads, mesh=init_device_mesh(rank_device().type, (2,)))
        heads(torch.full((1,), 4.0, device=rank_device()))[dist.get_rank()].sum().backward()
        gradients = [head.weight.grad for head in heads]
        for gradient in [] if is_sharded else gradients:
            if gradient is not None:
                dist.all_reduce(gradient.div_(2))
        found.append([g if g is None else (g.full_tensor() if is_sharded else g).item() for g in gradients])
    return found


def test_zeros_stay_for_a_reduction_that_we_do_not_know():
    assert run_ranks(train_one_head_on_each_rank) == [[[2, 2, 0], [2, 2, None]]] * 2


def receive_a_tensor_that_only_an_unused_result_needs():
    """A pipeline stage must send a gradient back for it."""
    compat.apply_all()
    hidden, extra = (torch.ones(2, requires_grad=True) for _ in range(2))
    torch.compile(lambda x, y: (x.sin(), y.cos()), backend="aot_eager")(hidden, extra)[0].sum().backward()
    return extra.grad.tolist()


def test_a_received_tensor_keeps_its_zeros():
    assert run_ranks(receive_a_tensor_that_only_an_unused_result_needs) == [[0, 0]] * 2
