import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compat

NAME = "autocast_nograd_cache"


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)


class Peek(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, None


def in_own_autocast(layer, x):
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, cache_enabled=True):
        layer(x)


def switched(layer, x):
    torch.set_grad_enabled(False)
    layer(x)
    torch.set_grad_enabled(True)


PASSES = {
    "no_grad": lambda layer, x: torch.no_grad()(layer.forward)(x),
    "inference_mode": lambda layer, x: torch.inference_mode()(layer.forward)(x),
    "switched": switched,
    "own autocast": in_own_autocast,
    "Function": lambda layer, x: Peek.apply(x, layer),
    "reentrant checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.parametrize("trains_first", [False, True])
@pytest.mark.parametrize("without_grad", PASSES.values(), ids=PASSES)
def test_a_weight_gets_its_gradient(without_grad, trains_first, device):
    layer, other = (torch.nn.Linear(2, 1, bias=False, device=device) for _ in range(2))
    x = torch.ones(1, 2, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        y = other(x) if trains_first else 0
        without_grad(layer, x)
        y = y + layer(x)
        assert torch.is_autocast_cache_enabled()
    y.sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_that_come_on_inside_no_grad(backend, device):
    layer, x = torch.nn.Linear(2, 1, bias=False, device=device), torch.ones(1, 2, device=device)

    def step():
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            target = layer(x)
            with torch.enable_grad():
                return layer(x) - target

    (torch.compile(step, backend=backend) if backend else step)().sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


class Casts(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.count = weight, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and args[0] is self.weight
        return op(*args, **kwargs or {})


def test_a_weight_that_is_used_twice_is_still_cast_once(device):
    layer, x = torch.nn.Linear(2, 2, device=device), torch.ones(1, 2, device=device)
    with Casts(layer.weight) as casts, torch.autocast(device.type, torch.bfloat16):
        hidden = layer(x)
        with torch.no_grad():
            scale = hidden.abs().max()
        layer(hidden / scale)
    assert casts.count == 1


def test_sampling_still_casts_once(device):
    layer, x = torch.nn.Linear(2, 2, device=device), torch.ones(1, 2, device=device)
    with Casts(layer.weight) as casts, torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        for _ in range(3):
            x = Peek.apply(torch.no_grad()(layer.forward)(x), layer)
    assert casts.count == 1


def test_a_cache_that_the_job_turned_off_stays_off():
    with torch.autocast("cpu", cache_enabled=False):
        torch.ones(1, requires_grad=True).sin()
        with torch.no_grad():
            pass
        assert not torch.is_autocast_cache_enabled()


def test_dynamo_compiles_none_of_our_frames():
    def step(x):
        with torch.autocast("cpu"), torch.no_grad():
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    counter = CompileCounter()
    torch._dynamo.utils.counters.clear()
    torch.compile(step, backend=counter)(torch.ones(2))
    assert (counter.frame_count, len(torch._dynamo.utils.counters["graph_break"])) == (2, 1)


def scaled(x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        scale = x.sum()
    with torch.autocast("cpu", torch.bfloat16):
        return torch.mm(x, x) * scale


@pytest.mark.skipif(compat.torch_matches(">=2.11"), reason="the patch is off")
def test_torchscript_still_compiles_the_context_managers():
    assert torch.jit.script(scaled)(torch.ones(1, 1)).item() == 1


def test_a_graph_break_inside_no_grad(device):
    layer, x = torch.nn.Linear(2, 1, bias=False, device=device), torch.ones(1, 2, device=device)

    def step():
        hidden = layer(x)
        with torch.no_grad():
            largest, scale = hidden.max().item(), hidden.mean() * 0 + 1
        return hidden * scale, largest

    with torch.autocast(device.type, torch.bfloat16):
        torch.compile(step, backend="aot_eager")()[0].sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


def test_what_notes_the_setting_sees_that_of_the_job():
    seen = []

    def block(x):
        seen.append(torch.is_autocast_cache_enabled())
        return x.sin()

    with torch.autocast("cpu"):
        y = checkpoint(block, torch.ones(1, requires_grad=True) * 2, use_reentrant=True)
        with torch.no_grad(), torch.autocast("cpu"), torch.enable_grad():
            block(y)
    y.backward()
    assert seen[1:] == [True, True]


def test_a_compiled_module_that_holds_a_functions_apply():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    module = torch.nn.Module()
    module.twice = Double.apply
    assert torch.compile(lambda x: module.twice(x), backend="eager")(torch.ones(1)).item() == 2
