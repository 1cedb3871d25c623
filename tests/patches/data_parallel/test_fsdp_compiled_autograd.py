import copy

import pytest
import torch
from support.ranks import rank_device, run_ranks
from torch import nn
from torch._dynamo import compiled_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches("<2.12"), reason="FSDP2 traces its own hooks")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        # The first term does not lead back to x, so a compiled backward may reach x before it.
        return self.side(self.side(torch.ones_like(x))) + self.main(x).tanh()


class Model(nn.Module):
    def __init__(self, order=(0, 1), checkpointed=False):
        super().__init__()
        self.blocks, self.order, self.checkpointed = nn.ModuleList([Block(), Block()]), order, checkpointed
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        x = x * self.scale
        for block in map(self.blocks.__getitem__, self.order):
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return x.float().square().mean()


def sharded(model, **options):
    model = copy.deepcopy(model).to(rank_device())
    mesh = init_device_mesh(rank_device().type, (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def train(model, backward, microbatches):
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    torch.manual_seed(torch.distributed.get_rank())
    gradients = []
    for _ in range(2):
        for number in range(microbatches):
            model.set_requires_gradient_sync(number == microbatches - 1)
            backward(model(torch.randn(3, 4).to(rank_device())))
        gradients.append([p.grad if p.grad is None else p.grad.full_tensor().cpu() for p in parameters])
        optimizer.step()
        optimizer.zero_grad()
    return gradients


def in_context(compiler):
    def backward(loss):
        with compiled_autograd._enable(compiler):
            loss.backward()

    return backward


def by_config(loss):
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(loss)


def partly_frozen():
    model = Model()
    model.blocks[1].side.requires_grad_(False)
    return model


# Dynamo is most of the cost, and a backward's order is set before it. The quick scenarios skip it.
CAPTURED = in_context(lambda graph: graph)
WIDER_GRADIENTS = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
BF16 = (
    WIDER_GRADIENTS if compat.torch_matches("<2.15") else MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
)
QUICK = {
    "plain": {},
    "block called twice": {"build": lambda: Model((0, 1, 0))},
    "idle block": {"build": lambda: Model((1,))},
    "checkpointed": {"build": lambda: Model(checkpointed=True)},
    "partly frozen": {"build": partly_frozen},
    "accumulation": {"microbatches": 2},
    "mixed precision": {"mp_policy": BF16},
    "mixed precision accumulation": {"mp_policy": BF16, "microbatches": 2},
}
SLOW = {
    f"{name} on aot_eager": {**options, "backward": in_context(torch.compile(backend="aot_eager"))}
    for name, options in QUICK.items()
} | {
    "config": {"backward": by_config},
    "inductor": {"backward": in_context(torch.compile)},
    "compiled blocks": {"backward": in_context(torch.compile(backend="aot_eager")), "compile_blocks": True},
}


def both_ways(build=Model, backward=CAPTURED, microbatches=1, compile_blocks=False, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = build()
    eager, compiled = sharded(model, **options), sharded(model, **options)
    for block in compiled.blocks if compile_blocks else ():
        block.compile(backend="aot_eager")
    captures = torch._dynamo.utils.counters["compiled_autograd"]
    captures.clear()
    got = train(compiled, backward, microbatches)
    return got, train(eager, torch.Tensor.backward, microbatches), captures["captures"]


def run_scenarios(names):
    compat.apply_all(strict=True)
    return {name: both_ways(**(QUICK | SLOW)[name]) for name in names}


def check(got, want, captures):
    assert captures > 0
    assert want[-1][0] is not None
    torch.testing.assert_close(got, want)


@pytest.fixture(scope="module")
def quick():
    return run_ranks(run_scenarios, list(QUICK))[0]


@pytest.mark.parametrize("name", QUICK)
def test_gradients_equal_eagers(name, quick):
    check(*quick[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_gradients_equal_eagers_with_a_compiler(name):
    check(*run_ranks(run_scenarios, [name])[0][name])


def memory_and_late_patch():
    plain, reduced = Model(), []
    plain.blocks = nn.ModuleList([nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)])
    x = torch.ones(3, 4, device=rank_device())
    CAPTURED(sharded(plain)(x))
    compat.apply("fsdp_compiled_autograd", strict=True)
    with pytest.raises(RuntimeError, match=r"torch\.compiler\.reset\(\)"):
        CAPTURED(sharded(plain)(x))

    torch.compiler.reset()
    model = sharded(plain)
    last_weight = model.blocks[1].weight
    model.blocks[0].register_forward_pre_hook(
        lambda _, args: args[0].register_hook(lambda _: reduced.append(last_weight.grad is not None)) and None
    )
    CAPTURED(model(x))
    return reduced


def test_finished_blocks_are_reduced_during_backward_and_a_late_patch_raises():
    assert run_ranks(memory_and_late_patch) == [[True], [True]]


def accumulate_wider_gradients():
    compat.apply("fsdp_compiled_autograd", strict=True)
    with pytest.raises(RuntimeError, match="set reduce_dtype equal to param_dtype"):
        train(sharded(Model(), mp_policy=WIDER_GRADIENTS), CAPTURED, microbatches=2)


@pytest.mark.skipif(compat.torch_matches("<2.15"), reason="these gradients train")
def test_gradients_wider_than_their_parameters_raise_with_advice():
    run_ranks(accumulate_wider_gradients)
