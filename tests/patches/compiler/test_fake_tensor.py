import pytest
import torch
from support.ranks import rank_device, run_ranks
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

import compat
from compat.patches.compiler._partitioned import released_parameter


@pytest.fixture(autouse=True)
def patched():
    compat.apply("fake_tensor", strict=True)
    compat.apply("fake_tensor_guards", strict=True)


def counted(function, **kwargs):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, **kwargs), counter


def rows(x, weight):
    return x * weight.shape[0]


class Block(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = released_parameter(4, 4, device=device)

    def forward(self, x):
        return (x @ self.weight).tanh()


def test_ordinary_tensors_keep_dynamic_shapes(device):
    compiled, counter = counted(lambda x: x.sin(), dynamic=True)
    for size in range(2, 14):
        compiled(torch.ones(size, device=device))
    assert counter.frame_count == 1


def compile_with_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    compat.apply_all()
    x = distribute_tensor(torch.arange(4.0), init_device_mesh(rank_device().type, (1,)), [Shard(0)])
    return torch.compile(lambda x: x * 2, backend="aot_eager", fullgraph=True)(x).full_tensor().tolist()


def test_dtensor_input_compiles():
    assert run_ranks(compile_with_dtensor, world=1) == [[0, 2, 4, 6]]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.float8_e4m3fn]
)
def test_tracing_takes_no_memory_and_no_random_numbers(dtype, device):
    petabytes = released_parameter(2**26, 2**26, dtype=dtype, device=device)
    before = torch.get_rng_state()
    assert counted(rows)[0](torch.ones((), device=device), petabytes) == 2**26
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("guards", [True, False])
@pytest.mark.parametrize("dynamic", [None, True])
def test_another_shape_recompiles(guards, dynamic):
    if not guards:
        compat.revert("fake_tensor_guards")
    compiled, counter = counted(rows, dynamic=dynamic)
    assert [compiled(torch.ones(()), released_parameter(n, 2)) for n in (3, 7, 3, 5)] == [3, 7, 3, 5]
    assert counter.frame_count == 3


def test_guard_tells_apart_what_else_a_graph_assumes():
    compiled, counter = counted(rows)
    frozen = released_parameter(3, 2).requires_grad_(False)
    odd = released_parameter(3, 2)
    odd.data = torch.ones(5)
    weights = [released_parameter(3, 2), released_parameter(3, 2, dtype=torch.half), frozen, odd]
    weights.append(torch.nn.Parameter(torch.empty(0)))
    assert [compiled(torch.ones(()), weight) for weight in weights] == [3, 3, 3, 5, 0]
    assert counter.frame_count == 5


def test_equal_blocks_share_one_graph_and_get_eager_gradients(device):
    compiled, counter = counted(lambda block, x: block(x))
    x = torch.randn(2, 4, device=device)
    for block in [Block(device) for _ in range(12)]:
        block.weight.data = torch.randn(4, 4, device=device)
        got, want = (torch.autograd.grad(y.sum(), block.weight) for y in (compiled(block, x), block(x)))
        torch.testing.assert_close(got, want)
    assert counter.frame_count == 1


@pytest.mark.parametrize("first", [(0,), (4, 4)])
def test_one_graph_serves_both_states(first, device):
    block = Block(device)
    compiled, counter = counted(lambda x: x * block.weight.numel())
    for shape in (first, (4, 4), (0,), (4, 4)):
        block.weight.data = torch.ones(shape, device=device)
        assert compiled(torch.ones((), device=device)) == 16
    assert counter.frame_count == 1


def test_a_graph_traced_while_released_runs_once_the_backend_gathers(device):
    block, full = Block(device), torch.randn(4, 4, device=device)

    def gathering_backend(graph, inputs):
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def gather_and_run(*args):
            block.weight.data = full
            return run(*args)

        return gather_and_run

    x = torch.randn(2, 4, device=device)
    torch.compile(block, backend=gathering_backend, fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(block.weight.grad, torch.autograd.grad(block(x).sum(), block.weight)[0])


def test_from_tensor_gives_one_full_fake_per_parameter(device):
    mode, weight = FakeTensorMode(), released_parameter(3, 2, device=device)
    fake = mode.from_tensor(weight)
    assert (fake.shape, fake.stride(), fake.device, fake.requires_grad) == (
        (3, 2),
        (2, 1),
        weight.device,
        True,
    )
    assert mode.from_tensor(weight) is fake
    assert mode.from_tensor(released_parameter(3, 2, device=device)) is not fake
    assert weight.shape == (0,)


def test_the_guard_patch_alone_changes_nothing():
    compat.revert("fake_tensor")
    compiled, weight = counted(rows)[0], released_parameter(3, 2)
    assert compiled(torch.ones(()), weight) == 0
    weight.data = torch.ones(3, 2)
    assert compiled(torch.ones(()), weight) == 3
