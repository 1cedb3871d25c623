"""`map_logits` and TRL's head, against the same functions of the full logits."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from peak import peak_bytes
from support.compiling import relative_error
from support.one_line import CPU, adapted, compiled, warnings_in
from support.ranks import run_ranks
from support.tiny_models import batch, step, tiny

import compat
from compat.huggingface import map_logits
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu

WORDS = 10_000


def statistics(logits, targets):
    """The log-probability of the target, the entropy, and a z-loss."""
    log_probs = logits.float().log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return log_probs.gather(-1, targets[..., None])[..., 0], entropy, logits.float().logsumexp(-1).square()


def not_compilable(logits, targets):
    torch._dynamo.graph_break()
    return statistics(logits, targets)


def unlabelled(tokens=96):
    inputs = batch(tokens=tokens)
    return inputs, inputs.pop("labels").roll(-1, 1)


def total(terms):
    return sum(each.mean() * weight for each, weight in zip(terms, (-1, 0.5, 0.1), strict=True))


def ours_and_eager(model, reference, function=statistics):
    inputs, targets = unlabelled()
    model.zero_grad()
    (loss := total(map_logits(function, model, inputs, targets).loss)).backward()
    got = [loss.detach(), *(each.grad for each in model.parameters() if each.requires_grad)]
    return got, step(reference, inputs, lambda output: total(statistics(output.logits, targets)))


@pytest.mark.parametrize(
    ("family", "function", "options"),
    [
        ("gemma2", statistics, {}),
        ("llama", not_compilable, {}),
        ("llama", statistics, {"keep_logits": True}),
        ("llama", statistics, {"min_sequence": 1000}),
    ],
)
def test_the_gradients_are_those_of_the_full_logits(family, function, options):
    model, reference, _ = compiled(tiny(family), **options)
    assert relative_error(*ours_and_eager(model, reference, function)) < 1e-4


def test_with_an_adapter_on_the_head(caplog):
    model, reference, handle = compiled(adapted(tiny("llama"), target_modules=["lm_head", "q_proj"]))
    assert relative_error(*ours_and_eager(model, reference)) < 1e-4
    assert "no full logits" in str(handle)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("function", [statistics, not_compilable])
@pytest.mark.parametrize("has_gradient", [True, False])
def test_the_full_logits_never_exist(function, has_gradient):
    model, reference, _ = compiled(tiny("llama", vocab_size=WORDS).train(has_gradient), chunk_tokens="auto")
    inputs, targets = unlabelled(1024)

    def run():
        with torch.set_grad_enabled(has_gradient):
            loss = total(map_logits(function, model, inputs, targets).loss)
        if has_gradient:
            loss.backward()
        return loss

    torch.testing.assert_close(run(), total(statistics(reference(**inputs).logits, targets)))
    assert peak_bytes(run, CPU) < 0.75 * targets.numel() * WORDS * 4


def test_distillation_from_a_teachers_hidden_states():
    (model, reference, handle), teacher = compiled(tiny("llama")), tiny("qwen2").requires_grad_(False)
    inputs, _ = unlabelled()
    hidden = teacher.model(**inputs).last_hidden_state

    def divergence(logits, hidden):
        wanted = teacher.lm_head(hidden * 5).log_softmax(-1)
        return F.kl_div(logits.log_softmax(-1), wanted, log_target=True, reduction="none").sum(-1)

    output = map_logits(divergence, model, inputs, hidden)
    output.loss.mean().backward()
    want = step(reference, inputs, lambda output: divergence(output.logits, hidden).mean())
    assert (
        relative_error([output.loss.detach().mean(), *(each.grad for each in model.parameters())], want)
        < 1e-4
    )
    assert "no full logits" in str(handle)
    torch.testing.assert_close(output.logits, reference(**inputs).logits)


def test_bad_input_is_named():
    (model, reference, _), (inputs, targets) = compiled(tiny("llama")), unlabelled()
    for arguments, message in [
        ((statistics, reference, inputs, targets), "compat.huggingface.compile"),
        ((statistics, model, inputs | {"labels": targets}, targets), "leave labels out"),
        ((statistics, model, inputs, targets[:, 1:]), r"must start with that of the tokens, \(2, 96\)"),
        ((lambda logits: logits.mean(), model, inputs), "a row for each token"),
        ((statistics, model, inputs | {"return_dict": False}, targets), "return_dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            map_logits(*arguments)
    assert relative_error(*ours_and_eager(model, reference)) < 1e-4


def on_a_rank(parallelism):
    model, reference, _ = compiled(tiny("llama"))
    if parallelism == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    else:
        let_fsdp_run_on_cpu()
        compat.apply("gloo_avg")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in (*model.model.layers, model.lm_head, model):
            torch.distributed.fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=False)
    got, want = ours_and_eager(model, reference)
    return relative_error([getattr(each, "full_tensor", each.clone)() for each in got], want)


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp2"])
def test_on_two_ranks(parallelism):
    assert max(run_ranks(on_a_rank, parallelism)) < 1e-4


@pytest.mark.parametrize(("family", "is_trained"), [("gemma2", True), ("phi", True), ("cohere", False)])
def test_trls_head_gives_trls_results(device, family, is_trained):
    utilities = pytest.importorskip("trl.trainer.utils")
    model = tiny(family, vocab_size=WORDS, initializer_range=0.2).to(device)
    model.lm_head.requires_grad_(is_trained)
    model, reference, handle = compiled(model)
    inputs = {name: each.to(device) for name, each in batch().items()}
    inputs["labels"][:, 1:] = reference(**inputs).logits.argmax(-1)[:, :-1]
    inputs["labels"][0, ::2], inputs["labels"][1, :20] = 5, -100
    names, results = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"), []

    def loss_of(output):
        results.append([output[name].detach().float() for name in names])
        return output.loss + output.entropy.mean()

    for each in (model, reference):
        utilities.add_fused_lm_head(each, temperature=0.7, outputs=names)
    inputs["fused_lm_head"] = True
    assert relative_error(step(model, inputs, loss_of), step(reference, inputs, loss_of)) < 1e-4
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert 0 < results[0][-1].mean() < 1
    assert "in slabs" in str(handle)


class WithBias(torch.nn.Module):
    """It also calls the model first on other tokens."""

    def __init__(self, model):
        super().__init__()
        self.config = model.config
        self.model, self.bias = model, torch.nn.Parameter(torch.linspace(-3, 3, model.config.vocab_size))

    def forward(self, input_ids, attention_mask, labels=None):
        with torch.no_grad():
            self.model(input_ids=input_ids[:, :10])
        output = self.model(input_ids=input_ids, attention_mask=attention_mask)
        output["logits"] = output.logits + self.bias
        return output


def with_a_hook(model):
    model.register_forward_hook(lambda _, args, output: output.__setitem__("logits", output.logits / 2))
    return model


def with_a_later_forward(model):
    earlier = model.forward

    def forward(**inputs):
        (output := earlier(**inputs)).logits.mul_(3)
        return output

    model.forward = forward
    return model


@pytest.mark.parametrize("wrapped", [WithBias, with_a_hook, with_a_later_forward])
def test_changes_to_the_logits_after_the_models_forward_count(wrapped, tmp_path):
    pair = [wrapped(each) for each in compiled(tiny("llama", layers=1))[:2]]
    assert relative_error(*ours_and_eager(*pair)) < 1e-4
    settings, results = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True), []
    for each in pair:
        each.zero_grad()
        (loss := transformers.Trainer(each, settings).compute_loss(each, batch())).backward()
        results.append([loss.detach(), *(weight.grad for weight in each.parameters())])
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("keep_logits", [False, True])
def test_the_function_may_write_to_its_logits_and_the_loss_comes_first(keep_logits):
    (model, reference, _), (inputs, _) = (
        compiled(tiny("llama", layers=1), keep_logits=keep_logits),
        unlabelled(),
    )
    output = map_logits(lambda logits: logits.div_(0.7).logsumexp(-1), model, inputs)
    torch.testing.assert_close(output[0], (reference(**inputs).logits / 0.7).logsumexp(-1))
