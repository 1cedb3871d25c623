"""Ranks whose graphs differ still communicate in one order, in buckets, within DeepSpeed's limits."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.zero3 import (
    Stack,
    assert_same_training,
    check_against_eager,
    compile_engine,
    features,
    make_engine,
    model_bytes,
    on_ranks,
    plain_loss,
    recorded_collectives,
    train,
    train_unsharded,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytest.importorskip("deepspeed")

MATRIX = 16 * 16


class Routed(Stack):
    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x).tanh()
        return x


class Checkpointed(Stack):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def route_of(step):
    """The same for four steps, so that it is replayed; then rank 0 alone strays, and then all do."""
    rank = dist.get_rank()
    if step < 4 or (step < 6 and rank):
        return [(0, 1, 2, 3, 4, 5), (5, 4, 3, 9), (7,)][rank]
    generator = torch.Generator().manual_seed(10 * step + rank)
    return tuple(torch.randint(12, (2 + 3 * rank,), generator=generator).tolist())


def check_routes():
    def loss_of(model, step):
        return model(features(step), route_of(step)).square().mean()

    engine = make_engine(Routed())
    compile_engine(engine, dynamic=False)
    assert_same_training(train(engine, loss_of, range(8)), train_unsharded(Routed(), loss_of, range(8)))


@on_ranks()
def test_ranks_may_use_different_weights():
    check_routes()


@on_ranks(world=3)
def test_three_ranks_may_use_different_weights():
    check_routes()


@on_ranks(("checkpointed",), ("uncompiled",))
def test_one_rank_runs_another_way(way):
    class Uncompiled(Stack):
        forward = torch.compiler.disable(Stack.forward)

    class Caller(nn.Module):
        def __init__(self, stack):
            super().__init__()
            self.stack = stack

        def forward(self, x):
            return self.stack(x)

    odd = Checkpointed if way == "checkpointed" else Uncompiled
    expected = train(make_engine(Caller(Stack())), plain_loss)
    engine = make_engine(Caller(odd() if dist.get_rank() == 0 else Stack()))
    compile_engine(engine, fullgraph=False)
    assert_same_training(train(engine, plain_loss), expected)


@on_ranks()
def test_steady_steps_are_bucketed_and_vote_once_a_pass():
    engine, _ = check_against_eager(lambda: make_engine(Stack(depth=32)), plain_loss)
    with recorded_collectives() as names:
        engine.backward(plain_loss(engine, 0))
    assert names.count("c10d::allreduce_") == 2
    # On the CPU a gather is one broadcast from each rank.
    assert 6 < len(names) - names.count("c10d::broadcast_") / 2 <= 30  # one for each use would be 127


@on_ranks(("stage3_prefetch_bucket_size", 0, 3), ("stage3_max_live_parameters", 2 * MATRIX, 6))
def test_gathers_stay_within_the_limit(option, limit, matrices):
    _, handle = check_against_eager(lambda: make_engine(Stack(depth=24), {option: limit}), plain_loss)
    assert 0 < handle.stats().peak_gathered_bytes <= matrices * MATRIX * 4


@pytest.mark.every_release
@on_ranks(("aot_eager", "fp32"), ("aot_eager", "autocast"), ("inductor", "autocast"))
def test_backward_gathers_again(backend, precision):
    """Losses would be right even if the weights, or their casts, were kept."""
    autocast = {"enabled": precision == "autocast", "dtype": "bfloat16"}
    engine = make_engine(Stack(), {"stage3_prefetch_bucket_size": 0}, torch_autocast=autocast)
    handle = compile_engine(engine, backend)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        output = engine(features(0))
    engine.backward(output.float().sum())
    assert saved
    assert max(saved) < MATRIX
    assert handle.stats().peak_gathered_bytes < model_bytes(engine) / 3


@on_ranks(("aot_eager",), ("inductor",))
def test_a_long_recomputation_does_not_hold_its_weights(backend):
    def build():
        return make_engine(
            Checkpointed(), {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": MATRIX}
        )

    engine, handle = check_against_eager(build, plain_loss, backend=backend)
    assert handle.stats().peak_gathered_bytes < model_bytes(engine) / 2


@on_ranks()
def test_comm_dtype_is_honoured():
    from compat.autocast import init_autocast_params

    def survives_rounding(tensors):
        return all(tensor.equal(tensor.bfloat16().float()) for tensor in tensors)

    for marked in (False, True):
        engine, whole = make_engine(Stack(depth=2)), Stack(depth=2).to(rank_device())
        if marked:
            init_autocast_params(engine, torch.bfloat16)
            for layer in whole.layers:  # the biases are persistent, and stay as they are
                layer.weight.data = layer.weight.data.bfloat16().float()
        compile_engine(engine)
        torch.testing.assert_close(engine(features(0)), whole(features(0)))
        actual = train(engine, plain_loss, range(1))
        assert_same_training(actual, train_unsharded(whole, plain_loss, range(1)), 1e-3)
        assert survives_rounding(actual["gradients"].values()) == marked


@on_ranks()
def test_one_rank_may_retry_after_bad_input():
    def loss_of(engine, step):
        if step == 3 and dist.get_rank() == 0:
            with pytest.raises((TypeError, RuntimeError)):
                engine()
        return plain_loss(engine, step)

    expected = train(make_engine(Stack(depth=4)), plain_loss)
    engine = make_engine(Stack(depth=4))
    compile_engine(engine)
    assert_same_training(train(engine, loss_of), expected)
