"""Short jobs that mix masks, packing, hooks, adapters, lengths and orders of calls, against eager."""

import contextlib
import copy
import functools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import relative_error
from support.one_line import adapted, checkpointed, compiled, packed
from support.tiny_models import batch, tiny

HOOKS = {
    "logs": lambda log: lambda _, args, result: log.append(result.detach().norm()),
    "scales": lambda log: lambda _, args, result: log.append(result.detach().norm()) or result * 1.5,
}
padded = st.tuples(st.sampled_from(["none", "left", "right", "both", "gaps"]), st.integers(50, 120))
documents = st.tuples(
    st.lists(st.integers(2, 50), min_size=2, max_size=3), st.integers(0, 9), st.integers(0, 9)
)
calls = st.fixed_dictionaries(
    {
        "batch": padded | documents,
        "mode": st.sampled_from(["train", "train", "train", "no_grad", "eval"]),
        "adapter": st.sampled_from(["default", "other", None]),
        "hook": st.none() | st.tuples(st.sampled_from(list(HOOKS)), st.integers(0, 1)),
        "reads_logits": st.booleans(),
        "backward_now": st.booleans(),
    }
)


@functools.cache
def models(has_checkpointing):
    model = adapted(tiny("mistral"), target_modules=["q_proj", "down_proj", "lm_head"])
    model.add_adapter("other", copy.copy(model.peft_config["default"]))
    model, reference, _ = compiled(model)
    if has_checkpointing:
        checkpointed(model.get_base_model())
    return model, reference


def loss_of(model, call, *, apart):
    """The sums over tokens of the cross-entropy, and of the squared logits."""
    if isinstance(call["batch"][0], str):
        batches = [batch(*call["batch"])]
    else:
        together, each = packed(*call["batch"])
        batches = each if apart else [together]
    total = 0
    for inputs in batches:
        output = model(**inputs, num_items_in_batch=100)
        is_token = inputs.get("attention_mask", torch.ones(1, 1))[..., None]
        total = (
            total
            + output.loss
            + ((output.logits * is_token).square().sum() / 1e3 if call["reads_logits"] else 0)
        )
    return total


def run(model, job, *, apart):
    adapters = [each for name, each in model.named_parameters() if "lora" in name]
    model.zero_grad()
    losses, waiting, log = [], [], []
    for call in job:
        model.train(call["mode"] != "eval").set_adapter(call["adapter"] or "default")
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(call["mode"] != "no_grad"))
            if call["adapter"] is None:
                stack.enter_context(model.disable_adapter())
            if call["hook"]:
                mlp = model.get_base_model().model.layers[call["hook"][1]].mlp
                counted = log if isinstance(call["batch"][0], str) else []
                stack.enter_context(mlp.register_forward_hook(HOOKS[call["hook"][0]](counted)))
            losses.append(loss_of(model, call, apart=apart))
        waiting += [losses[-1]] if losses[-1].requires_grad else []
        if waiting and (call["backward_now"] or call is job[-1]):
            for each in adapters:
                each.requires_grad_()
            sum(waiting).backward()
            waiting = []
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in adapters]
    return [torch.stack(losses).detach(), torch.tensor([1.0, *log]), *gradients]


@pytest.mark.parametrize("has_checkpointing", [pytest.param(False, marks=pytest.mark.slow), True])
@settings(max_examples=int(os.environ.get("DIFFERENTIAL_JOBS", "12")))
@given(st.lists(calls, min_size=1, max_size=4))
def test_any_job_has_eagers_results(has_checkpointing, job):
    model, reference = models(has_checkpointing)
    got, want = run(model, job, apart=False), run(reference, job, apart=True)
    torch.testing.assert_close(got[:2], want[:2], rtol=1e-4, atol=1e-4)
    assert (
        not any(each.any() for each in want[2:])
        or relative_error([got[0], *got[2:]], [want[0], *want[2:]]) < 1e-4
    )
