import pytest
import torch
from support.compiling import Partitioned
from torch import nn
from torch.utils.checkpoint import checkpoint

import compat
from compat._engine.outcomes import what_mattered
from compat._graph import hints, read


def running_scale(x, state):
    y = x * (state + 1).rsqrt()
    state.lerp_(x.detach().square(), 0.5)
    return y


def memory_bank(x, state):
    y = x @ state.clone().t()
    state[:2] = x.detach()[:2]
    return y.sin()


def part_of_a_bank(x, state):
    y = x @ state[1:3].clone().t()
    state.mul_(2)
    return y.sin()


def codebook(x, state):
    y = x[:2] * state[torch.arange(2, device=x.device)]
    state.add_(1)
    return y


def broadcast_row(x, state):
    y = x * state[0].exp().expand_as(x)
    state.data.add_(1)
    return y


def in_a_checkpoint(x, state):
    y = checkpoint(lambda t, scale: (t * scale).sin(), x, state + 1, use_reentrant=False)
    state.add_(1)
    return y


KINDS = [running_scale, memory_bank, part_of_a_bank, codebook, broadcast_row, in_a_checkpoint]


def every_kind(x, *states):
    return sum(kind(x, state).square().sum() for kind, state in zip(KINDS, states, strict=True))


def two_steps(function, device, count=1, rows=6):
    """Both forwards come before the backward, as with two views of a batch."""
    torch.manual_seed(0)
    x = torch.rand(rows, 4, device=device, requires_grad=True)
    states = [torch.rand(rows, 8, device=device)[:, ::2] for _ in range(count)]
    losses = [function(x, *states).square().sum() for _ in range(2)]
    return [*losses, *torch.autograd.grad(sum(losses), x), *states]


def without_clones(function, **options):
    """As Inductor partitions: with the graph's own copies removed first."""
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    class WithoutClones(Partitioned):
        def _partition(self, joint, *args, **kwargs):
            remove_noop_ops(joint.graph)
            return super()._partition(joint, *args, **kwargs)

    return WithoutClones(function, **options)


def saved_bytes(compiled):
    return sum(map(hints.nbytes, read.outputs(compiled.forward.graph)[1:]))


@pytest.mark.parametrize(("budget", "dynamic"), [(1.0, False), (0.0, False), (1.0, True)])
def test_gradients_equal_eagers(budget, dynamic, device):
    compat.apply("updated_buffer", strict=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        got = two_steps(without_clones(every_kind, dynamic=dynamic), device, len(KINDS))
    torch.testing.assert_close(got, two_steps(every_kind, device, len(KINDS)))
    assert what_mattered("updated_buffer")


def test_the_backward_does_not_update_again(device):
    def count_calls(x, state):
        state.add_(1)
        return x.sin()

    compat.apply("updated_buffer", strict=True)
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        torch.testing.assert_close(
            two_steps(without_clones(count_calls), device), two_steps(count_calls, device)
        )


def test_with_min_cut(any_plan_gains, device):
    def layers(x, state):
        return memory_bank((x[None] @ x[:4]).tanh()[0], state)

    compat.apply("updated_buffer", strict=True)
    compat.apply("min_cut", min_sequence=1, chunk_tokens=4)
    got = two_steps(without_clones(layers), device, rows=16)
    torch.testing.assert_close(got, two_steps(layers, device, rows=16))
    assert "failed" not in str(compat.long_context.plans()[-1])


@pytest.mark.parametrize("function", [codebook, part_of_a_bank])
def test_a_large_bank_is_not_copied_whole(function, device):
    def of_few_rows(x, state):
        return function(x[:2], state)

    compat.apply("updated_buffer", strict=True)
    compiled = without_clones(of_few_rows)
    torch.testing.assert_close(
        two_steps(compiled, device, rows=999), two_steps(of_few_rows, device, rows=999)
    )
    assert saved_bytes(compiled) < 999


def test_batch_norm_and_counters_compile_as_in_stock(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)

    def graphs():
        compiled = without_clones(model)
        compiled(torch.rand(8, 4, device=device))
        return compiled.forward.code, compiled.backward.code

    stock = graphs()
    compat.apply("updated_buffer", strict=True)
    assert "copy_" in stock[0]
    assert graphs() == stock
    assert not what_mattered("updated_buffer")


@pytest.mark.slow
def test_inductor(device):
    compat.apply_all()
    got = two_steps(torch.compile(every_kind, fullgraph=True), device, len(KINDS))
    torch.testing.assert_close(got, two_steps(every_kind, device, len(KINDS)))
