import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import compat
from compat._engine.outcomes import what_mattered

NAME = "checkpoint_recompile"


def expert(table, rows):
    return table[rows].sin().sum()


def checkpointed(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def each_call(call, table, sizes):
    return sum(checkpointed(call, table, size) for size in sizes)


def all_calls(call, table, sizes):
    return checkpointed(lambda table: sum(call(table, size) for size in sizes), table)


def nested(call, table, sizes):
    return checkpointed(lambda table: each_call(call, table.cos(), sizes).sin(), table)


def train(function, loss, steps, device):
    def call(table, size):
        return function(table * 1, torch.arange(size, device=device) % 8)

    table = torch.linspace(0, 1, 32, device=device).view(8, 4).requires_grad_()
    return [torch.autograd.grad(loss(call, table, sizes), table) for sizes in steps]


@pytest.fixture(autouse=True)
def patched():
    compat.apply(NAME, strict=True)


@pytest.mark.parametrize("loss", [each_call, all_calls, nested])
def test_gradients_equal_eagers_in_every_step(loss, device):
    steps = [(2, 50, 2), (2, 50), (50, 2, 9), (2,)]
    counter = CompileCounterWithBackend("aot_eager")
    got = train(torch.compile(expert, backend=counter), loss, steps, device)
    torch.testing.assert_close(got, train(expert, loss, steps, device))
    assert counter.frame_count == 2
    assert what_mattered(NAME)


def recording_backend(name, calls):
    def backend(graph, inputs):
        number = len(calls)
        return lambda *args: calls.append((name, number)) or graph(*args)

    return backend


def test_with_one_size_in_each_step_the_graphs_are_stocks(device):
    def graphs_run():
        torch.compiler.reset()
        calls = []
        train(
            torch.compile(expert, backend=recording_backend("", calls)),
            each_call,
            [(2, 2), (50, 50), (2, 2)],
            device,
        )
        return calls

    patched = graphs_run()
    assert not what_mattered(NAME)
    compat.revert_all()
    assert patched == graphs_run()


def test_a_graph_does_not_give_way_to_another_backends(device):
    calls = []
    first, second = (torch.compile(expert, backend=recording_backend(name, calls)) for name in "ab")
    train(lambda *args: first(*args) + second(*args), each_call, [(2,), (2,)], device)
    assert [name for name, _ in calls] == ["a", "b"] * 4
    assert len(set(calls)) == 2


def test_of_two_older_graphs_that_fit_the_second_pass_runs_that_of_the_first(device):
    calls = []
    compiled = torch.compile(expert, backend=recording_backend("", calls))

    def call(table, size, varies=None):
        arguments = [table * 1, torch.arange(size, device=device) % 2]
        if varies is not None:
            torch._dynamo.mark_dynamic(arguments[varies], 0)
        return compiled(*arguments)

    table = torch.ones(8, 4, device=device, requires_grad=True)
    only_first, both, only_second = (table, 50, 1), (table, 4), (table[:6], 4, 0)
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
        call(*only_first), call(*only_second)
        sum(checkpointed(call, *arguments) for arguments in (only_first, both, only_second)).backward()
    assert [number for _, number in calls[2:]] == [0, 0, 1, 1, 0, 0]
