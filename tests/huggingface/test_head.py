"""The loss without the full logits, and those logits on demand."""

import pickle

import pytest
import torch
import transformers
from support.compiling import relative_error
from support.one_line import (
    FUSED,
    adapted,
    checkpointed,
    compiled,
    on_the_floor,
    peak_of,
    warnings_in,
)
from support.ranks import rank_device, run_ranks
from support.tiny_models import LAYERS, VOCABULARY, batch, error, step, tiny
from torch import nn
from torch.nn.utils import prune

import compat
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu


def test_the_losss_own_arguments():
    model, reference, handle = compiled(tiny("gemma3_text", final_logit_softcapping=0.1))
    inputs = batch() | {"num_items_in_batch": torch.tensor(77), "shift_labels": batch()["labels"].flip(1)}
    assert error(model, reference, inputs) < 1e-5
    assert "no full logits" in str(handle)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_half_precision_head_runs_in_slabs(autocast, monkeypatch):
    monkeypatch.setattr("compat.huggingface._head.slabs._LOGITS_IN_A_SLAB", {"cpu": 1})
    model = tiny("gemma3_text", layers=1, final_logit_softcapping=0.5, tie_word_embeddings=False)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCABULARY) / 4)
    model, reference, handle = compiled(model if autocast else model.bfloat16())
    inputs = batch("none", tokens=40)
    inputs["labels"][0, :9] = -100
    for each in (model, reference):
        each.forward = torch.autocast("cpu", enabled=autocast)(each.forward)
    assert error(model, reference, inputs) < 3e-2
    assert "in slabs of 128 words" in str(handle)
    with pytest.raises(RuntimeError, match="outside the vocabulary"):
        model(**inputs | {"labels": inputs["labels"] + VOCABULARY})


def test_a_loss_that_does_more_with_the_logits_gets_them():
    def with_z_loss(logits, labels, **_):
        usual = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return usual + logits.logsumexp(-1).square().mean()

    model = tiny("llama", layers=1)
    model.loss_function = with_z_loss
    model, reference, handle = compiled(model)
    assert error(model, reference, batch()) < 1e-5
    assert type(model(**batch()).logits) is torch.Tensor
    assert "full logits, as the model does more" in str(handle)


def test_full_logits_leave_no_room_to_save_attention():
    model = checkpointed(tiny("llama", vocab_size=2000, **FUSED))
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    model, _, handle = compiled(model)
    for _ in range(2):
        step(model, batch("none"))
    assert f"attention recomputed in {LAYERS} of" in str(handle)


def test_logits_that_are_overwritten_keep_their_earlier_uses():
    def overwriting(logits, labels, **_):
        doubled, flat = (logits * 2).flatten(0, 1), logits.flatten(0, 1)
        with torch.no_grad():
            constant = flat / 3
        logits.mul_(5)
        return sum(
            torch.nn.functional.cross_entropy(each, labels.flatten()) for each in (doubled, flat, constant)
        )

    model = tiny("llama", layers=1)
    model.loss_function = overwriting
    model, reference, _ = compiled(model)
    assert error(model, reference, batch()) < 1e-5


def with_z_loss(output):
    return output.loss + output.logits.logsumexp(-1).square().mean()


@pytest.mark.every_release
def test_logits_on_demand_have_eagers_values_and_gradients():
    model, reference, handle = compiled(tiny("gemma3_text", layers=1, final_logit_softcapping=0.5))
    output, want = model(**batch()), reference(**batch()).logits
    assert type(output) is transformers.modeling_outputs.CausalLMOutputWithPast
    assert hasattr(output, "logits")
    assert (output.logits.shape, output.logits.requires_grad) == (want.shape, True)
    assert "no full logits" in str(handle)
    output.loss.backward()
    for read in (lambda o: o.logits, lambda o: o[1], lambda o: pickle.loads(pickle.dumps(o))["logits"]):
        torch.testing.assert_close(read(output), want)
    assert output.logits.argmax(-1).tolist() == want.argmax(-1).tolist()
    assert "other code reads them" in str(handle)
    assert error(model, reference, batch(), loss_of=with_z_loss) < 1e-5
    as_a_tuple = batch() | {"return_dict": False}
    assert error(model, reference, as_a_tuple, loss_of=lambda o: o[1].square().mean()) < 1e-5


def test_copies_of_the_logits_and_writes_to_them():
    def loss_of(output):
        before, constant = output.logits.to(torch.float64), output.logits.detach()
        output.logits[:, :5] = 0
        return output.logits.square().mean() + before.sin().mean() + (constant * before).mean()

    model, reference, _ = compiled(tiny("llama", layers=1))
    assert error(model, reference, batch(), loss_of=loss_of) < 1e-5


def test_a_hook_on_the_weight_sees_its_gradient_once():
    def run(model):
        seen = []
        model.lm_head.weight.register_hook(lambda gradient: seen.append(1) or 2 * gradient)
        return step(model, batch(), with_z_loss), len(seen)

    model, reference, _ = compiled(tiny("llama", layers=1))
    (got, count), (want, _) = run(model), run(reference)
    assert (relative_error(got, want) < 1e-5, count) == (True, 1)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_logits_are_refused_once_the_weights_have_changed(options):
    model, _, _ = compiled(tiny("llama", layers=1))
    (output := model(**batch())).loss.backward()
    torch.optim.AdamW(model.parameters(), **options).step()
    with pytest.raises(RuntimeError, match=r"have changed.*keep_logits=True"):
        output.logits.sum()


def test_a_weight_that_a_hook_computes_gets_the_gradient_of_the_logits():
    model, reference, _ = compiled(tiny("llama", layers=1))
    for each in (model, reference):
        prune.l1_unstructured(each.lm_head, "weight", 0.5)
    assert error(model, reference, batch(), loss_of=with_z_loss) < 1e-5


def as_a_leaf(logits):
    (leaf := logits.detach().requires_grad_()).square().sum().backward()
    return leaf.grad


def without_gradients(logits):
    with torch.inference_mode():
        return logits.detach().argmax(-1)


USES = {
    "as a leaf": as_a_leaf,
    "in inference mode": without_gradients,
    "as a parameter": lambda logits: nn.Parameter(logits.detach()) + 0,
    "cut off": lambda logits: torch.tensor(logits.detach_().requires_grad),
    "differentiated": lambda logits: torch.autograd.grad(logits.clone().square().sum(), logits)[0],
    "compiled": lambda logits: torch.compile(lambda x: x.logsumexp(-1), backend="aot_eager")(logits),
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_of_the_logits(use):
    model, reference, _ = on_the_floor(tiny("llama", layers=1))
    torch.testing.assert_close(*(USES[use](each(**batch()).logits) for each in (model, reference)))


def test_what_describes_the_logits_computes_nothing_and_their_gradient_cannot_be_watched():
    model, _, handle = on_the_floor(tiny("llama", layers=1))
    logits = model(**batch()).logits
    assert (logits._base, logits.is_cpu, logits.nbytes) == (None, True, 2 * 96 * VOCABULARY * 4)
    for watch in (logits.retain_grad, lambda: logits.register_hook(print)):
        with pytest.raises(RuntimeError, match="keep_logits=True"):
            watch()
    assert "reads them" not in str(handle)


def under_fsdp():
    from torch.distributed.fsdp import fully_shard

    let_fsdp_run_on_cpu()
    compat.apply("gloo_avg")
    model, reference, handle = compiled(tiny("llama", layers=1))
    mesh, inputs = torch.distributed.init_device_mesh(rank_device().type, (2,)), batch()
    inputs = {name: each.to(rank_device()) for name, each in inputs.items()}
    for part in (model.lm_head, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=False)
    step(model, inputs)
    assert "reads them" not in str(handle)
    loss, *gradients = step(model, inputs, with_z_loss)
    want = step(reference.to(rank_device()), inputs, with_z_loss)
    assert relative_error([loss, *(each.full_tensor() for each in gradients)], want) < 1e-4


@pytest.mark.every_release
def test_fsdp_reads_no_logits_and_lets_the_job_read_them():
    run_ranks(under_fsdp)


def test_keep_logits():
    model, reference, _ = compiled(tiny("llama", layers=1), keep_logits=True)
    assert type(model(**batch()).logits) is torch.Tensor
    assert error(model, reference, batch(), loss_of=with_z_loss) < 1e-5


def test_logits_are_those_of_the_adapter_that_was_on():
    model, reference, _ = compiled(adapted(tiny("llama", layers=1), target_modules=["lm_head"]))
    output = model(**batch())
    with model.disable_adapter():
        torch.testing.assert_close(output.logits, reference(**batch()).logits)


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["lm_head"], "use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [5, 6]},
    ],
    ids=["lora", "dora", "saved", "tokens"],
)
def test_any_adapter_on_the_head_spares_the_logits(adapter):
    base = tiny("llama", layers=1, vocab_size=16000, tie_word_embeddings="trainable_token_indices" in adapter)
    model, reference, _ = compiled(adapted(base, **{"target_modules": ["q_proj"]} | adapter))
    assert error(model, reference, batch(), loss_of=with_z_loss) < 1e-5
    assert peak_of(model, batch(tokens=600)) < 2 * 600 * 16000 * 4


def test_a_backend_without_decompositions_spares_the_logits():
    model, reference, _ = compiled(tiny("llama", layers=1, vocab_size=16000), backend="aot_eager")
    assert error(model, reference, inputs := batch(tokens=400)) < 1e-5
    assert peak_of(model, inputs) < 2 * 400 * 16000 * 4 / 2


def under_ddp(options):
    from accelerate.utils import convert_outputs_to_fp32

    model, reference, _ = compiled(tiny("llama", layers=1, vocab_size=16000))
    inputs = batch(tokens=400 + torch.distributed.get_rank())
    for each in (model, reference):
        each.forward = convert_outputs_to_fp32(torch.autocast("cpu")(each.forward))
    model, reference = (nn.parallel.DistributedDataParallel(each, **options) for each in (model, reference))
    only_logits = error(model, reference, inputs, loss_of=lambda output: output.logits.square().mean())
    return only_logits, peak_of(model, inputs) / (2 * 400 * 16000 * 2)


@pytest.mark.parametrize(
    "options",
    [{"find_unused_parameters": True}, pytest.param({"static_graph": True}, marks=pytest.mark.slow)],
)
def test_accelerates_cast_and_ddps_walk_compute_nothing(options):
    pytest.importorskip("accelerate")
    for only_logits, share_of_the_logits in run_ranks(under_ddp, options):
        assert only_logits < 3e-2
        assert share_of_the_logits < (1 if "static_graph" in options else 0.8)


def test_logits_are_refused_once_an_adapter_is_merged_into_a_frozen_head():
    model, _, _ = compiled(adapted(tiny("llama", layers=1), target_modules=["lm_head"]))
    output = model(**batch())
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="keep_logits"):
        output.logits.sum()


def test_batches_of_other_shapes_and_as_many_tokens_keep_the_plan(caplog):
    model, reference, handle = compiled(tiny("llama", layers=1), chunk_tokens="auto")
    for rows, tokens in ((2, 256), (4, 128)):
        assert error(model, reference, batch("none", tokens, rows)) < 1e-5
    assert handle.report().predicted_peak
    assert not warnings_in(caplog)
