"""DeepSpeed stays the engine: its options, checkpoints and hooks work, and what cannot is refused."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.zero3 import (
    Stack,
    assert_same_training,
    check_against_eager,
    compile_engine,
    features,
    make_engine,
    on_ranks,
    plain_loss,
    train,
    train_unsharded,
)
from torch import nn

pytest.importorskip("deepspeed")

short_stack = functools.partial(Stack, depth=3)

OPTIONS = {
    "nothing_persistent": {"zero": {"stage3_param_persistence_threshold": 0}},
    "all_persistent": {"zero": {"stage3_param_persistence_threshold": 10**6}},
    "cpu_offload": {
        "zero": {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.05,
    },
    "leaf_modules": {"zero": {"leaf_module": {"names": ["layers.1"]}}},
    "predivide": {"zero": {"reduce_scatter": False}, "gradient_predivide_factor": 4.0},
}


@on_ranks(*((name,) for name in OPTIONS))
def test_option(name):
    check_against_eager(lambda: make_engine(short_stack(), **OPTIONS[name]), plain_loss)


@on_ranks()
def test_fp16_skips_a_step_that_overflows():
    from deepspeed.accelerator import get_accelerator

    def loss_of(engine, step):
        return engine(features(step).half()).float().square().mean() * (1e9 if step == 1 else 1)

    def build():
        return make_engine(short_stack(), fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})

    with pytest.MonkeyPatch.context() as patch:
        # DeepSpeed asks for fast fp16, which most CPUs lack. Torch computes it anyway.
        patch.setattr(get_accelerator(), "is_fp16_supported", lambda: True)
        engine, _ = check_against_eager(build, loss_of, tolerance=5e-3)
    assert engine.skipped_steps == 1


@on_ranks()
def test_backward_on_the_loss_itself():
    build = functools.partial(make_engine, gradient_accumulation_steps=2)
    expected = train(build(short_stack()), plain_loss)
    engine = build(short_stack())
    compile_engine(engine)
    assert_same_training(train(engine, plain_loss, backward=torch.Tensor.backward), expected)


@on_ranks()
def test_a_gradient_for_the_input_leaves_the_weights_alone():
    def loss_of(engine, step):
        x = features(step).requires_grad_()
        (direction,) = torch.autograd.grad(engine.module(x).sum(), x)
        return engine(x.detach() + 0.1 * direction).square().mean()

    check_against_eager(lambda: make_engine(short_stack()), loss_of, graphs=2)


@on_ranks()
def test_two_uses_with_the_same_gradient_both_count():
    class Doubled(nn.Linear):
        def forward(self, x):
            return x @ (self.weight + self.weight)

    check_against_eager(lambda: make_engine(short_stack(lambda width: Doubled(width, width))), plain_loss)


@on_ranks()
def test_a_penalty_on_a_persistent_parameter_adds_up():
    def loss_of(engine, step):
        return plain_loss(engine, step) + engine.layers[0].bias.square().sum()

    engine = make_engine(short_stack())
    compile_engine(engine)
    assert_same_training(train(engine, loss_of), train_unsharded(short_stack(), loss_of))


@on_ranks()
def test_a_parameter_frozen_later_gets_no_gradient():
    def loss_of(engine, step):
        engine.module.layers[1].weight.requires_grad_(step != 1)
        return plain_loss(engine, step)

    check_against_eager(lambda: make_engine(short_stack()), loss_of, graphs=2)


@on_ranks()
def test_a_stock_module_with_dynamic_shapes():
    def build():
        return make_engine(nn.Sequential(*short_stack().layers, nn.LayerNorm(16), nn.Linear(16, 1)))

    check_against_eager(
        build, lambda engine, step: engine(features(step)[: 2 + step % 3]).mean(), dynamic=True
    )


@on_ranks((True,), (False,))
def test_checkpoints_cross_over(saved_compiled):
    expected = train(make_engine(short_stack()), plain_loss, range(6))
    saver, loader = make_engine(short_stack()), make_engine(short_stack())
    compile_engine(saver if saved_compiled else loader)
    train(saver, plain_loss, range(3))
    train(loader, plain_loss, range(10, 12))
    saver.save_checkpoint("checkpoint")
    loader.load_checkpoint("checkpoint")
    expected["losses"] = expected["losses"][3:]
    assert_same_training(train(loader, plain_loss, range(3, 6)), expected)
    assert_same_training(train(saver, plain_loss, range(3, 6)), expected)


def snapshot(engine):
    """All that we might change: attributes, classes, and hooks in their order."""
    state = [nn.functional.linear, set(vars(engine)), set(vars(engine.optimizer))]
    for module in engine.module.modules():
        hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        state += [type(module), type(module._parameters), set(vars(module))]
        state += [list(kind.items()) for kind in hooks]
    return state


@pytest.mark.every_release
@on_ranks()
def test_remove_returns_to_eager():
    expected = train(make_engine(short_stack()), plain_loss, range(12))
    engine = make_engine(short_stack())
    engine.module.layers[1].register_forward_hook(lambda module, inputs, output: output * 1)
    losses = [train(engine, plain_loss, range(3))["losses"]]
    before = snapshot(engine)
    handle = compile_engine(engine)
    losses.append(train(engine, plain_loss, range(3, 6))["losses"])
    handle.remove()
    handle.remove()
    assert snapshot(engine) == before
    losses.append(train(engine, plain_loss, range(6, 9))["losses"])
    compile_engine(engine)
    last = train(engine, plain_loss, range(9, 12))
    assert_same_training(last | {"losses": torch.cat([*losses, last["losses"]])}, expected)


@on_ranks()
def test_backward_after_remove_is_an_error():
    engine = make_engine(short_stack())
    handle = compile_engine(engine)
    loss = plain_loss(engine, 0)
    handle.remove()
    with pytest.raises(RuntimeError, match=r"before handle\.remove"):
        engine.backward(loss)


@on_ranks()
def test_hooks_that_a_library_registers_again_are_set_aside():
    def loss_of(engine, step):
        if step == 2:
            engine.optimizer.parameter_offload._remove_module_hooks()
            engine.optimizer.parameter_offload._register_deepspeed_module(engine.module)
        return plain_loss(engine, step)

    expected = train(make_engine(short_stack()), plain_loss)
    engine = make_engine(short_stack())
    compile_engine(engine)
    assert_same_training(train(engine, loss_of), expected)


@on_ranks()
def test_one_rank_may_run_alone_on_gathered_parameters():
    from deepspeed.runtime.zero import GatheredParameters

    engine = make_engine(short_stack())
    compile_engine(engine)
    with torch.no_grad():
        expected = [engine(features(0)) for _ in range(3)][-1]
        with GatheredParameters(list(engine.module.parameters())):
            for _ in range(dist.get_rank() * 2):
                torch.testing.assert_close(engine(features(0)), expected)
        torch.testing.assert_close(engine(features(0)), expected)


@on_ranks()
def test_one_rank_may_run_alone_on_a_gathered_submodule():
    from deepspeed.runtime.zero import GatheredParameters

    expected = train(make_engine(short_stack()), plain_loss)
    engine = make_engine(short_stack())
    compile_engine(engine)
    layer, x = engine.module.layers[1], features(0)
    with torch.no_grad(), GatheredParameters(list(layer.parameters())):
        for _ in range(dist.get_rank() * 2):
            torch.testing.assert_close(layer(x), x @ layer.weight.t() + layer.bias)
    assert_same_training(train(engine, plain_loss), expected)


@on_ranks()
def test_a_deep_copy_is_a_model_of_its_own():
    from deepspeed.runtime.zero import GatheredParameters

    def build():
        return nn.Sequential(short_stack(), nn.GRU(16, 16))

    engine = make_engine(build())
    compile_engine(engine)
    with GatheredParameters(list(engine.module.parameters())):
        twin = copy.deepcopy(engine.module)
    torch.testing.assert_close(twin.state_dict(), build().to(engine.device).state_dict())
    assert all(module._compiled_call_impl is None for module in twin.modules())


@on_ranks()
def test_a_second_engine_needs_the_handle_removed():
    results = []
    for compiled in (False, True):
        model = short_stack()
        first = make_engine(model)
        handle = compile_engine(first, fullgraph=False) if compiled else None
        train(first, plain_loss)
        first.destroy()
        second = make_engine(model)
        if compiled:
            with pytest.raises(RuntimeError, match="second engine"):
                second(features(0))
            handle.remove()
        results.append((train(second, plain_loss), len(model.layers[0]._forward_pre_hooks)))
    assert_same_training(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]  # the destroyed engine's hooks stay away


@on_ranks()
def test_another_backend_works_with_a_warning():
    from torch._dynamo.testing import CompileCounterWithBackend

    backend = CompileCounterWithBackend("aot_eager")
    with pytest.warns(UserWarning, match="may keep every gathered weight"):
        check_against_eager(lambda: make_engine(short_stack()), plain_loss, backend=backend)
    assert backend.frame_count == 1


@on_ranks()
def test_an_empty_parameter_in_a_graph_is_an_error():
    class Penalised(Stack):
        def forward(self, x):
            return super().forward(x) + next(self.parameters()).norm()

    class Allocates(Stack):
        def forward(self, x):
            like = next(self.parameters())
            return super().forward(x.to(like)) + like.new_ones(16)

    check_against_eager(lambda: make_engine(Allocates(depth=2)), plain_loss)
    engine = make_engine(Penalised(depth=2))
    compile_engine(engine)
    with pytest.raises(RuntimeError, match=r"reached through parameters\(\)"):
        engine(features(0))


@on_ranks()
def test_a_replaced_parameter_is_an_error():
    engine = make_engine(short_stack())
    compile_engine(engine)
    engine.module.layers[1].weight = make_engine(short_stack()).module.layers[1].weight
    with pytest.raises(RuntimeError, match=r"replacing the parameter layers\.1\.weight"):
        engine(features(0))
    assert type(engine.module.layers[0]) is nn.Linear


@on_ranks((True,), (False,))
def test_a_parameter_replaced_in_forward_is_an_error(in_graph):
    def substituted(layer, x):
        return torch.func.functional_call(layer, {"weight": torch.eye(16, device=x.device)}, (x,))

    call = substituted if in_graph else torch.compiler.disable(substituted)

    class Substitutes(Stack):
        def forward(self, x, substitute=False):
            return call(self.layers[1], x) if substitute else super().forward(x)

    expected = train(make_engine(Substitutes(depth=3)), plain_loss)
    engine = make_engine(Substitutes(depth=3))
    compile_engine(engine, fullgraph=False)
    with pytest.raises(RuntimeError, match=r"replacing a parameter \(Linear\.weight\)"):
        engine(features(0), substitute=True)
    assert_same_training(train(engine, plain_loss), expected)


def assert_refused(engine, match, error=None, **arguments):
    import compat.zero3

    before = snapshot(engine)
    with pytest.raises(error or compat.zero3.UnsupportedError, match=match):
        compat.zero3.compile(engine, **arguments)
    assert snapshot(engine) == before


@on_ranks(("register_hook",), ("register_post_accumulate_grad_hook",))
def test_a_gradient_hook_is_refused(register):
    expected = train(make_engine(short_stack()), plain_loss)
    engine = make_engine(short_stack())
    add_hook = functools.partial(getattr(engine.module.layers[1].weight, register), lambda _: None)
    match = r"gradient hooks on a parameter \(layers\.1\.weight\)"
    with add_hook():
        assert_refused(engine, match)
    compile_engine(engine)
    with add_hook(), pytest.raises(RuntimeError, match=match):
        engine(features(0))
    assert_same_training(train(engine, plain_loss), expected)


@on_ranks()
def test_refusals():
    import deepspeed
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadParamConfig

    import compat.zero3

    with pytest.raises(TypeError, match=r"deepspeed\.initialize"):
        compat.zero3.compile(short_stack())
    assert_refused(make_engine(short_stack(), {"stage": 2}), "ZeRO stage 2")

    expected = train(make_engine(short_stack()), plain_loss)
    engine = make_engine(short_stack())
    # These features need CUDA or a compiled extension to start, so they are set on a running engine.
    zero = engine._config.zero_config
    for owner, name, value, match in [
        (zero, "offload_param", DeepSpeedZeroOffloadParamConfig(device="nvme"), "NVMe"),
        (zero, "zero_quantized_weights", True, r"ZeRO\+\+ \(zero_quantized_weights"),
        (zero, "zero_quantized_gradients", True, r"ZeRO\+\+ \(zero_quantized_gradients"),
        (zero, "zero_hpz_partition_size", 2, r"ZeRO\+\+ \(zero_hpz"),
        (engine._config.compile_config, "deepcompile", True, "DeepCompile"),
        (engine, "sequence_parallel_size", 2, "sequence parallelism"),
        (engine.optimizer, "use_muon", True, "Muon"),
        (deepspeed, "__version__", "0.21.0", r"DeepSpeed 0\.21\.0"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            assert_refused(engine, match)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(engine.optimizer), "partition_grads")
        assert_refused(engine, "partition_grads is missing")
    with torch._dynamo.config.patch(compiled_autograd=True):
        assert_refused(engine, "compiled autograd")
    assert_refused(engine, "CUDA graphs", mode="reduce-overhead")
    assert_refused(engine, "freezing", options={"freezing": True})
    assert_refused(engine, "no_such_backend", RuntimeError, backend="no_such_backend")
    assert_refused(engine, "no_such_argument", TypeError, no_such_argument=1)
    assert_same_training(train(engine, plain_loss), expected)

    handle = compile_engine(engine)
    assert_refused(engine, "already compiled")
    with pytest.raises(compat.zero3.UnsupportedError, match=r"engine\.compile"):
        engine.compile()
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(RuntimeError, match="compiled autograd"),
    ):
        engine(features(0))
    handle.remove()
    engine.compile(backend="eager")
    assert_refused(engine, "already compiled")
