"""Code that runs outside any graph gets gathered weights, and does not keep them."""

import copy

import pytest
import torch
from support.zero3 import (
    Stack,
    assert_same_training,
    check_against_eager,
    compile_engine,
    features,
    graphs_and_breaks,
    make_engine,
    model_bytes,
    on_ranks,
    plain_loss,
    settled_stats,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytest.importorskip("deepspeed")


class Disabled(Stack):
    def forward(self, x):
        return self.outside(self.layers[0](x))

    @torch.compiler.disable
    def outside(self, x):
        for layer in self.layers[1:]:
            x = layer(x).tanh()
        return x


class BreakInLoop(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
            torch._dynamo.graph_break()
        return x


class Matmul(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / 4)

    def forward(self, x):
        return x @ self.weight.t()


class WeightCrossesBreak(Matmul):
    def forward(self, x):
        return torch.compiler.disable(torch.matmul)(x, self.weight.t())


class AsksForWeight(Matmul):
    def forward(self, x):
        return super().forward(x) if hasattr(self, "weight") else x


NO_PREFETCH = {"stage3_prefetch_bucket_size": 0}


def matrix_ids(engine):
    return tuple(param.ds_id for param in engine.module.parameters() if not param.ds_persist)


def check_fallback(build, **arguments):
    return check_against_eager(build, plain_loss, graphs=None, fullgraph=False, **arguments)


@pytest.mark.every_release
@on_ranks()
def test_disabled_frame_releases_and_gathers_again():
    engine, handle = check_fallback(lambda: make_engine(Disabled(), NO_PREFETCH))
    outside = matrix_ids(engine)[1:]
    before = handle.stats().total_gathers
    loss = plain_loss(engine, 0)
    stats = settled_stats(handle)
    assert stats.held_param_ids == ()
    assert stats.last_gathered_param_ids == stats.last_released_param_ids == outside
    assert stats.total_gathers == before + len(outside)
    engine.backward(loss)
    assert handle.stats().total_gathers == before + 2 * len(outside)
    assert 0 < handle.stats().peak_gathered_bytes < model_bytes(engine) / 3


@on_ranks(("loop",), ("crossing",), ("autocast",), ("eager",))
def test_no_weight_waits_for_backward(case):
    def build():
        if case == "autocast":
            return make_engine(
                Disabled(Matmul), NO_PREFETCH, torch_autocast={"enabled": True, "dtype": "bfloat16"}
            )
        return make_engine(BreakInLoop(WeightCrossesBreak if case == "crossing" else None), NO_PREFETCH)

    tolerance = 1e-2 if case == "autocast" else 1e-5
    engine, handle = check_fallback(
        build, tolerance=tolerance, backend="eager" if case == "eager" else "aot_eager"
    )
    loss = plain_loss(engine, 0)
    before = settled_stats(handle)
    engine.backward(loss)
    assert before.held_param_ids == ()
    assert handle.stats().peak_gathered_bytes < model_bytes(engine) / 3
    if case != "loop":  # there, each layer may be a graph of its own
        assert handle.stats().total_gathers >= before.total_gathers + len(engine.module.layers) - 1


@pytest.mark.every_release
@on_ranks((True,), (False,))
def test_guards_do_not_gather(fullgraph):
    engine, handle = check_against_eager(
        lambda: make_engine(Stack(AsksForWeight)), plain_loss, fullgraph=fullgraph
    )
    engine(features(0)[:3])  # a failed guard is evaluated once more, to report it
    assert graphs_and_breaks() == (2, 0)
    assert handle.stats().total_gathers == 0


@on_ranks()
def test_a_weight_that_the_model_keeps_is_reported():
    class Keeps(Disabled):
        @torch.compiler.disable
        def outside(self, x):
            self.kept = self.layers[2].weight
            return x

    engine = make_engine(Keeps())
    handle = compile_engine(engine, fullgraph=False)
    engine(features(0))
    assert settled_stats(handle).held_param_ids == (engine.module.layers[2].weight.ds_id,)
    assert handle.stats().last_released_param_ids == ()
    del engine.module.kept
    assert settled_stats(handle).held_param_ids == ()


@on_ranks()
def test_persistent_and_user_gathered_parameters_stay():
    from deepspeed.runtime.zero import GatheredParameters

    results = []
    for compiled in (False, True):
        engine = make_engine(Disabled())
        first, second = engine.module.layers[:2]
        handle = compile_engine(engine, fullgraph=False) if compiled else None
        with GatheredParameters([first.weight, second.weight], modifier_rank=0):
            first.weight.data.mul_(2)
            second.weight.data.add_(0.1)
            if compiled:
                inside = plain_loss(engine, 0)
                engine.backward(inside)
                engine.optimizer.zero_grad()
                assert first.weight.shape == second.weight.shape == (16, 16)
                assert first.bias.shape == second.bias.shape == (16,)
                assert second.weight.ds_id not in handle.stats().last_gathered_param_ids
        assert first.weight.numel() == 0
        results.append(train(engine, plain_loss))
    assert_same_training(results[1], results[0])
    torch.testing.assert_close(inside.item(), results[0]["losses"][0].item())


@on_ranks()
def test_a_weight_updated_in_forward_is_not_served_from_the_prefetch():
    from deepspeed.runtime.zero import GatheredParameters

    class Momentum(Stack):
        def forward(self, x):
            x = self.layers[0](x)
            self.update()
            return self.layers[2](self.layers[1](x))

        @torch.compiler.disable
        def update(self):
            params = list(self.layers[1].parameters())
            with GatheredParameters(params, modifier_rank=0):
                for param in params:
                    param.data.mul_(0.9)

    def build(zero=()):
        model = Momentum()
        model.layers[1].requires_grad_(False)
        return make_engine(model, zero)

    expected = train(build(NO_PREFETCH), plain_loss)
    engine = build()
    compile_engine(engine, fullgraph=False)
    assert_same_training(train(engine, plain_loss), expected)


@on_ranks(("forward",), ("backward",))
def test_an_exception_restores_everything(where):
    def fail(*_):
        raise ZeroDivisionError

    class Fragile(Disabled):
        failing = False

        @torch.compiler.disable
        def outside(self, x):
            if self.failing and where == "backward":
                x.register_hook(fail)
            x = super().outside(x)
            return fail() if self.failing and where == "forward" else x

    expected = train(make_engine(Fragile()), plain_loss, range(8))
    engine = make_engine(Fragile())
    handle = compile_engine(engine, fullgraph=False)
    linear = nn.functional.linear
    train(engine, plain_loss)
    engine.module.failing = True
    with pytest.raises(ZeroDivisionError):
        engine.backward(plain_loss(engine, 0))
    engine.module.failing = False
    assert all(type(layer) is nn.Linear and layer.weight.numel() == 0 for layer in engine.module.layers)
    assert nn.functional.linear is linear
    assert "forward" not in vars(engine.module)
    assert settled_stats(handle).held_param_ids == ()
    engine.optimizer.zero_grad()
    expected["losses"] = expected["losses"][4:]
    assert_same_training(train(engine, plain_loss, range(4, 8)), expected)


@on_ranks()
def test_forward_may_call_itself():
    class Recursive(Stack):
        def forward(self, x, again=True):
            x = self.layers[0](x)
            return self.layers[2](self.outside(x)) if again else self.layers[1](x)

        @torch.compiler.disable
        def outside(self, x):
            return self.layers[3](self(x, again=False))

    def reference(model, x):
        first, second, third, fourth = model.layers[:4]
        return third(fourth(second(first(first(x)))))

    class Unrolled(Stack):
        forward = reference

    expected = train(make_engine(Unrolled()), plain_loss)
    engine = make_engine(Recursive())
    compile_engine(engine, fullgraph=False)
    assert_same_training(train(engine, plain_loss), expected)


@on_ranks()
def test_two_engines_in_one_backward():
    results = []
    for compiled in (False, True):
        student, teacher = (
            make_engine(Disabled()),
            make_engine(Disabled(depth=4).requires_grad_(False), optimize=False),
        )
        bystander = make_engine(Disabled())
        if compiled:
            handles = [compile_engine(engine, fullgraph=False) for engine in (student, teacher, bystander)]
        results.append(
            train(student, lambda engine, step, t=teacher.module: t(engine(features(step))).square().mean())
        )
    assert_same_training(results[1], results[0])
    assert handles[0].stats().last_gathered_param_ids == matrix_ids(student)[1:]
    assert handles[1].stats().last_gathered_param_ids == matrix_ids(teacher)[1:]
    assert handles[2].stats().total_gathers == handles[2].stats().peak_gathered_bytes == 0


@on_ranks((True,), (False,))
def test_checkpointing_outside_a_graph(reentrant):
    class Checkpointed(Disabled):
        @torch.compiler.disable
        def outside(self, x):
            for layer in self.layers[1:]:
                x = checkpoint(layer, x, use_reentrant=reentrant).tanh()
            return x

    check_fallback(lambda: make_engine(Checkpointed()))


@on_ranks()
def test_submodules_can_be_called_directly():
    def loss_of(engine, step):
        return engine.module.layers[0](engine(features(step))).square().mean()

    check_against_eager(lambda: make_engine(Stack()), loss_of)


@on_ranks()
def test_recurrent_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.lstm = nn.LSTM(16, 16)

        def forward(self, x):
            return self.lstm(x)[0]

    check_fallback(lambda: make_engine(Recurrent()))


@on_ranks()
def test_the_callers_saved_tensor_hooks_still_run():
    engine = make_engine(Disabled())
    compile_engine(engine, fullgraph=False)
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: seen.append(tensor.shape) or tensor, copy.copy
    ):
        engine(features(0))
    assert seen.count((4, 16)) >= len(engine.module.layers)


@on_ranks()
def test_a_modified_activation_is_still_an_error():
    class Overwrites(Disabled):
        @torch.compiler.disable
        def outside(self, x):
            return x.tanh().add_(1)

    engine = make_engine(Overwrites())
    compile_engine(engine, fullgraph=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(plain_loss(engine, 0))


@on_ranks((True,), (False,))
def test_changing_a_weight_in_forward_is_an_error(in_graph):
    class Clamps(Matmul):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.1, 0.1)
            return super().forward(x)

    engine = make_engine(Stack(Clamps))
    compile_engine(engine)
    with pytest.raises(RuntimeError, match="changing a partitioned parameter in place"):
        (engine if in_graph else engine.module.layers[0])(features(0))
