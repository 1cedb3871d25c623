"""Blocks that have no plan run under a checkpoint, which must be right where a stock one is not."""

import copy
import functools
import gc
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from peak import peak_bytes
from support.compiling import relative_error
from support.one_line import (
    CPU,
    FUSED,
    adapted,
    checkpointed,
    compiled,
    on_the_floor,
    peak_of,
    warnings_in,
)
from support.processes import python
from support.tiny_models import LAYERS, batch, error, step, tiny
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef


@torch.library.custom_op("tests::opaque_square", mutates_args=())
def opaque_square(x: torch.Tensor) -> torch.Tensor:
    return x * x


opaque_square.register_fake(torch.empty_like)
opaque_square.register_autograd(
    lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_activation(model, make):
    for layer in model.model.layers:
        layer.mlp.act_fn = make()
    return model


@pytest.mark.parametrize(
    "function",
    [lambda x: opaque_square(x), torch.compiler.disable(F.silu)],
    ids=["an opaque op", "a graph break"],
)
def test_what_no_plan_can_recompute_falls_to_the_floor_with_one_warning(function, caplog):
    model = with_activation(tiny("llama", layers=6, **FUSED), lambda: Calling(function))
    model, reference, handle = compiled(model)
    inputs = batch("right", tokens=256)
    first = peak_bytes(lambda: model(**inputs).loss.backward(), CPU)
    assert error(model, checkpointed(reference), inputs) < 1e-5
    assert max(first, peak_of(model, inputs)) <= peak_of(reference, inputs)
    assert handle.report().blocks == {"checkpointed": 6}
    assert len(warnings_in(caplog)) == 1


def test_attention_dropout_has_the_same_draws_in_both_runs():
    """With gaps the mask is dense, so the draws are torch's own."""
    model, reference, handle = on_the_floor(tiny("llama", attention_dropout=0.5))
    step(model, batch("gaps"))
    got, want = ((torch.manual_seed(0), step(each, batch("gaps")))[1] for each in (model, reference))
    assert relative_error(got, want) < 1e-5
    assert handle.report().blocks == {"checkpointed": LAYERS}


@pytest.mark.every_release
@pytest.mark.parametrize("has_checkpointing", [False, True])
def test_prefix_tuning(has_checkpointing):
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model, reference, handle = compiled(peft.get_peft_model(tiny("llama"), config).train())
    if has_checkpointing and transformers.__version__.startswith("5.17"):
        pytest.skip("this release drops the cache before the block's forward")
    if has_checkpointing:
        checkpointed(model.get_base_model())
    assert error(model, reference, batch("right")) < 1e-5
    assert handle.report().blocks == {"checkpointed": LAYERS}


@pytest.mark.parametrize("prepare", [on_the_floor, compiled])
def test_two_adapters_and_two_modes_before_one_backward(prepare):
    def gradients(model):
        torch.manual_seed(0)
        losses = []
        for name in ("default", "other"):
            model.set_adapter(name)
            losses.append(model(**batch()).loss)
        model.eval()
        for key, each in model.named_parameters():
            each.requires_grad_("lora" in key)
        with model.disable_adapter():
            for key, each in model.named_parameters():
                each.requires_grad_("lora" in key)
            sum(losses).backward()
        return [losses[0], *(each.grad for key, each in model.named_parameters() if "lora" in key)]

    model = adapted(tiny("llama"), lora_dropout=0.3 if prepare is on_the_floor else 0)
    model.add_adapter("other", copy.copy(model.peft_config["default"]))
    model, reference, _ = prepare(model.train())
    assert relative_error(gradients(model), gradients(reference)) < 1e-5
    assert not model.training
    assert not any(each.training for each in model.modules())


class Counting(nn.Module):
    """As a router that balances its experts: its result depends on what it has counted."""

    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(96))
        self.norm, self.calls, self.history = nn.BatchNorm1d(96), 0, []
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        noise = torch.rand(96, generator=self.generator) + random.random()
        result = (self.norm(x.mT).mT * (noise + self.load + self.calls + len(self.history))).tanh()
        self.load += x.detach().abs().mean((0, 1))
        self.calls += 1
        self.history.append(1)
        return result


@pytest.mark.parametrize("has_checkpointing", [False, True])
def test_a_block_that_counts_leaves_the_state_that_eager_does(has_checkpointing):
    def run(model):
        random.seed(0)
        found = step(model, batch(), lambda output: output.loss + model(**batch("left")).loss)
        counter = model.model.layers[0].mlp.act_fn
        state = [counter.calls, counter.history, random.random(), counter.generator.get_state().tolist()]
        return [*found, *model.buffers()], state

    model, reference, handle = compiled(with_activation(tiny("llama"), Counting))
    (got, state), (want, eagers) = run(checkpointed(model) if has_checkpointing else model), run(reference)
    assert (relative_error(got, want) < 1e-5, state) == (True, eagers)
    assert handle.report().blocks == {"checkpointed": LAYERS}


def test_other_weights_for_one_call():
    def run(model):
        weights = {name: nn.Parameter(each.detach() * 1.5) for name, each in model.named_parameters()}
        loss = torch.func.functional_call(model, weights, kwargs=batch()).loss
        return [loss, *torch.autograd.grad(loss, list(weights.values()))]

    model, reference, _ = on_the_floor(tiny("llama"))
    assert relative_error(run(model), run(reference)) < 1e-5


def test_what_a_hook_returns_is_freed_by_the_backward_and_not_by_the_collector():
    model, _, _ = on_the_floor(tiny("llama"))
    storages = []

    def shift(module, args, result):
        storages.append(StorageWeakRef((result := result + 1).untyped_storage()))
        return result

    model.model.layers[0].mlp.register_forward_hook(shift)
    gc.disable()
    try:
        step(model, batch())
        assert [each.expired() for each in storages] == [True]
    finally:
        gc.enable()


def test_recorded_outputs_are_recorded_once():
    model, reference, _ = on_the_floor(tiny("mixtral"))
    inputs = batch() | {"output_router_logits": True, "output_hidden_states": True}
    assert error(model, reference, inputs, loss_of=lambda o: o.loss + sum(o.hidden_states).mean()) < 1e-5


def test_the_floor_needs_no_dense_mask():
    model, reference, _ = on_the_floor(tiny("llama", layers=1), keep_logits=True)
    inputs = batch("right", tokens=2000, rows=1)
    assert error(model, reference, inputs) < 1e-5
    assert peak_of(model, inputs) < 4 * 2000**2 < peak_of(checkpointed(reference), inputs)


def test_a_selective_checkpoint_of_the_users_keeps_its_policy():
    asked = []

    def policy(context, op, *args, **kwargs):
        asked.append(op)
        return op is torch.ops.aten.mm.default

    contexts = functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, policy)
    model, reference, _ = on_the_floor(tiny("llama"))
    function = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
    model._set_gradient_checkpointing(True, function)
    assert error(model, reference, batch("none")) < 1e-5
    assert torch.ops.aten.mm.default in asked


def test_below_min_sequence_nothing_changes():
    model, reference, handle = compiled(checkpointed(tiny("llama")), min_sequence=97)
    assert error(model, reference, batch()) == 0
    assert peak_of(model, batch()) == pytest.approx(peak_of(reference, batch()), rel=0.01)
    assert "shorter than min_sequence" in str(handle)


_WITHOUT_A_NAME = """
import importlib, logging, sys, transformers.models.mixtral.modeling_mixtral
from support.tiny_models import batch, error, tiny
module, name = sys.argv[1].split(":")
module = importlib.import_module(module)
hidden = vars(module).pop(name)
from support.one_line import compiled
vars(module)[name] = hidden
logging.getLogger("compat").addHandler(logging.StreamHandler(sys.stdout))
model, reference, handle = compiled(tiny("llama", layers=1))
assert error(model, reference, batch() | {"output_hidden_states": True}) < 1e-5
assert "as before" not in handle.report().blocks
"""


@pytest.mark.parametrize(
    "name",
    [
        "transformers.utils.output_capturing:_active_collector",
        pytest.param("transformers.masking_utils:sdpa_mask", marks=pytest.mark.slow),
    ],
)
def test_a_release_that_lacks_a_name_still_trains_and_says_what_is_lost(name, pytestconfig, tmp_path):
    paths = ":".join(str(pytestconfig.rootpath / folder) for folder in ("tests", "examples", "."))
    assert (
        python("-c", _WITHOUT_A_NAME, name, cwd=tmp_path, PYTHONPATH=paths).stdout.count(
            "lacks names that we use"
        )
        == 1
    )


def test_lora_on_experts_whose_weights_peft_parametrizes_for_each_call():
    model, reference, _ = on_the_floor(adapted(tiny("qwen3_moe")))
    assert error(model, reference, batch()) < 1e-5
