"""Hooks, replaced functions, threads and the Hub's kernels see what they saw without us."""

import importlib
import inspect
import re
import threading
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.compiling import relative_error
from support.one_line import (
    adapted,
    checkpointed,
    compiled,
    on_the_floor,
    peak_of,
    warnings_in,
)
from support.tiny_models import LAYERS, batch, error, step, tiny
from torch import nn
from torch.nn.utils import prune

import compat
import compat.huggingface


def counting(seen):
    return lambda module, args, result: seen.append(result.norm())


def overwrite(module, args, result):
    result.mul_(2)


def set_an_attribute(module, args):
    module.scaling = 1.0


def edit_the_keywords(module, args, kwargs):
    kwargs["hidden_states"] = kwargs["hidden_states"].sin()


HOOKS = {
    "returns": lambda block: block.mlp.register_forward_hook(lambda _, args, result: result.tanh()),
    "overwrites": lambda block: block.mlp.register_forward_hook(overwrite),
    "draws": lambda block: block.mlp.register_forward_pre_hook(lambda _, args: F.dropout(args[0])),
    "sets": lambda block: block.self_attn.register_forward_pre_hook(set_an_attribute),
    "edits": lambda block: block.self_attn.register_forward_pre_hook(edit_the_keywords, with_kwargs=True),
    "backward": lambda block: block.mlp.register_full_backward_hook(lambda _, given, __: (2 * given[0],)),
    "prunes": lambda block: prune.l1_unstructured(block.mlp.up_proj, "weight", 0.5),
    "around": lambda block: block.register_forward_hook(lambda _, args, result: 2 * result),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_of_each_kind_that_comes_later(kind):
    model, reference, handle = compiled(tiny("llama"))
    step(model, batch())
    results = []
    for each in (model, reference):
        HOOKS[kind](each.model.layers[1])
        torch.manual_seed(0)
        results.append(step(each, batch()))
    assert relative_error(*results) < 1e-5
    assert "as before" not in handle.report().blocks


def ablate_through_data(model):
    def ablate(module, args, result):
        result.data[..., :48] = 0

    model.model.layers[0].mlp.up_proj.register_forward_hook(ablate)


def quantize_through_data(model):
    def quantize(module, args, result):
        result.data = (result.data * 8).round() / 8

    model.model.layers[0].mlp.up_proj.register_forward_hook(quantize)


def swap_a_weight(model):
    layer, full = model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.up_proj.weight.data
    layer.register_forward_pre_hook(lambda *_: setattr(layer.weight, "data", full.sign() * 0.02))
    layer.register_forward_hook(lambda *_: setattr(layer.weight, "data", full))


def scale_a_weight_in_place(model):
    def scale(factor):
        layer.weight.data.mul_(factor)

    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(lambda *_: scale(2))
    layer.register_forward_hook(lambda *_: scale(0.25))


class Gated(nn.Module):
    gate = 1.0

    def forward(self, x):
        return F.silu(x) * self.gate


def set_a_siblings_attribute(model):
    block = model.model.layers[0]
    block.mlp.act_fn = Gated()
    block.self_attn.register_forward_hook(
        lambda _, __, out: setattr(block.mlp.act_fn, "gate", 1 + out[0].detach().norm(dim=-1, keepdim=True))
    )


def steer_a_frozen_model(model):
    def steer(module, args, result):
        result[:, -20:] += model.vector

    model.requires_grad_(False).vector = nn.Parameter(torch.ones(64))
    model.model.layers[0].self_attn.o_proj.register_forward_hook(steer)


def ask_for_a_gradient(model):
    def ask(module, args, result):
        result.requires_grad_()

    model.requires_grad_(False).model.layers[0].mlp.down_proj.requires_grad_()
    model.model.layers[0].self_attn.o_proj.register_forward_hook(ask)


def return_what_the_model_overwrites(model, is_frozen=False):
    model.requires_grad_(not is_frozen).model.layers[0].mlp.requires_grad_()
    model.model.layers[0].mlp.act_fn = nn.ReLU(inplace=True)
    model.model.layers[0].mlp.up_proj = nn.Sequential(nn.Dropout(0.5, inplace=True), nn.Linear(64, 96))
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0] * 1.5)
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda _, __, out: out * 1.5)


@pytest.mark.parametrize(
    "change",
    [
        ablate_through_data,
        quantize_through_data,
        swap_a_weight,
        scale_a_weight_in_place,
        set_a_siblings_attribute,
        steer_a_frozen_model,
        ask_for_a_gradient,
        return_what_the_model_overwrites,
        lambda model: return_what_the_model_overwrites(model, is_frozen=True),
    ],
)
def test_the_second_run_sees_all_that_a_hook_did(change):
    def run(model):
        torch.manual_seed(0)
        change(model)
        step(model, batch())
        return [*step(model, batch()), *model.state_dict().values()]

    model, reference, handle = on_the_floor(tiny("llama", layers=1))
    assert relative_error(run(model), run(reference)) < 1e-5
    assert handle.report().blocks == {"checkpointed": 1}


def test_hooks_with_keywords_that_are_removed_before_the_backward():
    tokens = batch()["input_ids"][0, 30:32].tolist()
    model, reference, _ = on_the_floor(adapted(tiny("llama"), alora_invocation_tokens=tokens))
    assert error(model, reference, batch()) < 1e-5


def test_the_warning_gives_what_hooks_keep(caplog):
    model, _, _ = on_the_floor(tiny("llama", layers=1))
    HOOKS["returns"](model.model.layers[0])
    step(model, batch(tokens=512, rows=8))
    assert any(each.endswith("keeps what they return or write, 1.0 MiB") for each in warnings_in(caplog))


def test_a_gradient_by_torch_func():
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (), inputs).loss

        inputs, weights = batch(), {name: each.detach() for name, each in model.named_parameters()}
        return list(torch.func.grad(loss)(weights).values())

    model, reference, handle = compiled(tiny("llama"))
    assert relative_error(gradients(model), gradients(reference)) < 1e-5
    assert handle.report().blocks == {"as before": LAYERS}


@pytest.mark.every_release
@pytest.mark.parametrize("has_checkpointing", [False, True])
def test_a_hook_fires_once_sees_its_gradient_and_compiles_nothing(has_checkpointing):
    def run(model):
        norms, caught = [], []
        mlp = model.model.layers[0].mlp
        hooks = [mlp.register_forward_hook(counting(norms))]
        hooks.append(mlp.register_forward_hook(lambda _, args, result: caught.append(result)))
        loss = model(**batch()).loss
        caught[0].retain_grad()
        for hook in hooks:
            hook.remove()
        (loss + norms[0]).backward()
        assert (len(norms), len(caught), len(mlp._forward_hooks)) == (1, 1, 0)
        return [loss, caught[0].grad, mlp.up_proj.weight.grad]

    model, reference, handle = compiled(tiny("llama", layers=1))
    assert relative_error(run(checkpointed(model) if has_checkpointing else model), run(reference)) < 1e-5
    assert handle.report().parts[0].graphs == 0


def test_a_hook_on_all_modules_runs_once_and_the_warning_gives_the_cost(caplog):
    model, reference, handle = compiled(tiny("llama"))
    seen = []

    def halve(module, args, result):
        seen.append(type(module))
        return result / 2 if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(halve):
        assert error(model, reference, batch()) < 1e-5
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    (warning,) = warnings_in(caplog)
    assert re.search(r"hooks on all modules.* 0\.\d MiB where a checkpoint keeps", warning)
    step(model, batch())
    assert handle.report().blocks == {"attention saved": LAYERS}


def test_a_replaced_forward_that_catches_an_activation_sees_its_gradient():
    def run(model):
        mlp, caught = model.model.layers[0].mlp, []
        forward = mlp.forward
        mlp.forward = lambda x: caught.append(forward(x)) or caught[-1]
        loss = model(**batch()).loss
        caught[0].retain_grad()
        loss.backward()
        return [loss, *(each.grad for each in caught)]

    model, reference, handle = compiled(tiny("llama"))
    assert relative_error(run(model), run(reference)) < 1e-5
    assert handle.report().blocks == {"as before": 1, "attention saved": 1}


class Tripling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 3 * result if function is F.scaled_dot_product_attention else result


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "cross_entropy", "linear", "a mode"])
@pytest.mark.parametrize("prepare", [compiled, on_the_floor])
def test_a_function_that_is_replaced_for_the_forward_alone(name, prepare):
    def run(model):
        stock = getattr(F, name, None)
        with Tripling() if stock is None else pytest.MonkeyPatch.context() as patch:
            if stock:
                patch.setattr(F, name, lambda *args, **kwargs: 3 * stock(*args, **kwargs))
            loss = model(**batch()).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    model, reference, _ = prepare(tiny("llama", layers=1))
    assert relative_error(run(model), run(reference)) < 1e-5


def test_another_thread_and_a_nested_call_are_in_no_step():
    model, reference, _ = compiled(tiny("llama", layers=1))
    seen, is_inside = [], threading.Event()

    def evaluate():
        with torch.no_grad():
            seen.append(model(**batch("left")).logits)

    def meanwhile(*_):
        if not is_inside.is_set():
            is_inside.set()
            evaluate()
            (thread := threading.Thread(target=evaluate)).start()
            thread.join()

    model.lm_head.register_forward_pre_hook(meanwhile)
    assert error(model, reference, batch()) < 1e-5
    assert [type(each) for each in seen] == [torch.Tensor] * 2
    torch.testing.assert_close(seen, [reference(**batch("left")).logits] * 2)


def test_two_threads_train_one_model():
    model, reference, _ = compiled(checkpointed(tiny("llama")))
    kinds, found = ["left", "right"], {}

    def gradients(model, kind):
        found[model, kind] = torch.autograd.grad(model(**batch(kind)).loss, list(model.parameters()))

    def meet(*_):
        barrier.wait(60)

    barrier = threading.Barrier(2)
    gradients(model, "both")
    model.model.layers[1].register_forward_pre_hook(meet)
    threads = [threading.Thread(target=gradients, args=(model, kind)) for kind in kinds]
    for thread in threads:
        thread.start()
    for thread, kind in zip(threads, kinds, strict=True):
        thread.join()
        gradients(reference, kind)
        assert relative_error(found[model, kind], found[reference, kind]) < 1e-5


@pytest.mark.parametrize("width", [20, 110])
def test_a_mask_of_another_width(width):
    model, reference, _ = compiled(tiny("llama", layers=1))
    mask = torch.ones(2, width, dtype=torch.long)
    mask[0, :9] = 0
    assert error(model, reference, batch() | {"attention_mask": mask}) < 1e-5


def test_our_edits_show_in_the_status_and_their_probes_fail_without_them():
    pytest.importorskip("deepspeed")
    pytest.importorskip("trl")
    compiled(tiny("llama", layers=1))
    for name in [f"huggingface_{each}" for each in ("masks", "trl", "label_smoothing", "zero3")]:
        importlib.import_module(compat._engine.registry.lookup(name).edits[0].module)
        probe = compat._engine.registry.lookup(name).probe
        assert (compat.status()[name].state, probe.run()) == ("applied", probe.want)
        compat.revert(name)
        torch.compiler.reset()
        if name == "huggingface_zero3":
            with pytest.raises(Exception, match="cannot be compiled"):
                probe.run()
        else:
            assert probe.run() != probe.want


@torch.library.custom_op("tests::silu", mutates_args=())
def silu_kernel(x: torch.Tensor, factor: float) -> torch.Tensor:
    return factor * F.silu(x)


silu_kernel.register_fake(lambda x, factor: torch.empty_like(x))
silu_kernel.register_autograd(
    lambda ctx, gradient: (ctx.factor * torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: (
        ctx.save_for_backward(inputs[0]),
        setattr(ctx, "factor", inputs[1]),
    ),
)


@pytest.mark.parametrize(
    ("forward", "way"),
    [
        (lambda self, x: silu_kernel(x, 1.0), "attention saved"),
        (lambda self, x: silu_kernel(x, 1.01), "checkpointed"),
        (lambda self, x: F.silu(x).clamp(max=0.1), "attention saved"),
    ],
    ids=["a kernel", "a kernel that differs", "other code"],
)
def test_a_forward_that_is_bound_by_hand_gives_its_own_result(forward, way):
    pytest.importorskip("kernels")
    model, reference, handle = compiled(tiny("llama", layers=8))
    for layer in (*model.model.layers, *reference.model.layers):
        layer.mlp.act_fn.forward = types.MethodType(forward, layer.mlp.act_fn)
    assert error(model, reference, batch()) < 1e-5
    assert handle.report().blocks == {way: 8}


class Repository:
    """Stands for one on the Hub. Its layer computes what the module does, where Dynamo cannot follow."""

    def __init__(self, function, calls):
        def forward(self, *args, **kwargs):
            calls.append(1)
            return function(self, *args, **kwargs)

        self.layer_name, self.forward = "Layer", torch.compiler.disable(forward)
        self.forward.__signature__ = inspect.signature(function)

    def load(self):
        return type("Layer", (nn.Module,), {"forward": self.forward})


def test_kernels_from_the_hub_cost_no_memory():
    kernels, llama, calls = pytest.importorskip("kernels"), transformers.models.llama.modeling_llama, []
    rotary = type(llama.apply_rotary_pos_emb).forward
    functions = {"RMSNorm": llama.LlamaRMSNorm.forward, "rotary_pos_emb": rotary}
    mapping = {name: {"cpu": Repository(function, calls)} for name, function in functions.items()}
    plain, _, _ = compiled(tiny("llama"))
    model, reference, _ = compiled(tiny("llama"))
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    assert error(model, reference, batch()) < 1e-5
    assert not calls
    assert peak_of(model, batch()) == peak_of(plain, batch())
    with torch.no_grad():
        model(**batch())
    assert len(calls) == 3 * LAYERS + 1
