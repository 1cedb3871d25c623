"""A model whose tokens are split over ranks, against the same model in one process."""

import copy
import gc
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from peak import peak_bytes
from support import families, shared_families
from support.compiling import relative_error
from support.one_line import adapted, checkpointed, hybrid, needs_states
from support.ranks import rank_device, run_ranks
from support.shared_families import averaged
from support.tiny_models import VOCABULARY, batch, step, tiny, without_kernels

import compat
import compat.huggingface
from compat.patches.data_parallel._fsdp_probe import let_fsdp_run_on_cpu

TOLERANCE = 1e-4
# Torch 2.6 cannot trace this transformers' blocks.
HAS_GRAPHS = compat.torch_matches(">=2.7") or transformers.__version__.startswith("5.17.")


def shared(model, **options):
    """The model on this rank's device, an eager copy, and the handle."""
    reference = copy.deepcopy(model.to(rank_device()))
    usual = {"backend": without_kernels, "chunk_tokens": 8, "sequence_parallel": dist.get_world_size()}
    return model, reference, compat.huggingface.compile(model, **usual | options)


def here(inputs):
    return {name: each.to(rank_device()) for name, each in inputs.items()}


def error(model, reference, inputs):
    return relative_error(averaged(step(model, here(inputs))), step(reference, here(inputs)))


def of_a_family(family):
    model, _, inputs, _ = families.built(family)
    return shared_families.judge(model, shared_families.wanted(model, inputs, dist.get_world_size()))


@pytest.mark.parametrize(
    ("family", "world"),
    [
        ("llama", 4),
        pytest.param("qwen3_5_text", 2, marks=needs_states),
        ("gpt_oss", 2),
        *(pytest.param(each, 4, marks=pytest.mark.slow) for each in ("gemma4_text", "bert", "deepseek_v32")),
    ],
)
@pytest.mark.skipif(not HAS_GRAPHS or torch.cuda.is_available(), reason="the sweep's own code is for the CPU")
def test_a_family_has_one_process_s_gradients_with_padding_and_packing(family, world):
    assert run_ranks(of_a_family, family, world=world) == [(shared_families.SPLIT, "")] * world


def with_awkward_sizes(backend):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48, "head_dim": 8}
    model, reference, handle = shared(tiny("llama", **sizes), backend=backend, recompute_attention=True)
    unlabelled = batch(tokens=97)
    unlabelled["labels"][:, :60] = -100
    errors = [error(model, reference, each) for each in (unlabelled, batch(tokens=131))]
    report = str(handle)
    # The last rank has only fillers, and then the batch is too short to split.
    return errors + [error(model, reference, batch("none", tokens, 1)) for tokens in (9, 3)], report


@pytest.mark.cuda_critical
@pytest.mark.every_release
@pytest.mark.parametrize(
    ("backend", "world"),
    [
        pytest.param("inductor", 2, marks=[] if torch.cuda.is_available() else pytest.mark.slow),
        (without_kernels, 4),
    ],
)
def test_any_size(backend, world):
    for errors, report in run_ranks(with_awkward_sizes, backend, world=world):
        assert max(errors) < TOLERANCE
        assert f"each of {world} ranks has {-(-131 // world)} tokens" in report
        assert "attention recomputed in 2 of 2 blocks" in report or not HAS_GRAPHS


def outside_graphs(family):
    model = adapted(tiny(family)) if family == "gpt2" else hybrid(family)
    model, reference, handle = shared(checkpointed(model), backend="eager")
    reference.config.use_cache = False
    return error(model, reference, batch(tokens=101)), handle.report().blocks


@pytest.mark.cuda_critical
@pytest.mark.parametrize("family", ["gpt2", pytest.param("qwen3_5_moe_text", marks=needs_states)])
def test_blocks_on_the_floor(family):
    for found, blocks in run_ranks(outside_graphs, family):
        assert found < TOLERANCE
        assert blocks == {"checkpointed": 2}


def under_autocast():
    model, reference, _ = shared(hybrid("lfm2"), backend="eager")
    with torch.autocast(rank_device().type, torch.bfloat16):
        return error(model, reference, batch(tokens=101))


@needs_states
def test_a_mixer_s_trial_leaves_no_cast_for_the_step():
    assert max(run_ranks(under_autocast)) < 0.1


def sharded(model, how, mesh):
    """What to call, and how to read the gradients after its backward."""
    if how == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model), torch.Tensor.backward, lambda each: each.grad
    if how == "fsdp2":
        let_fsdp_run_on_cpu()
        compat.apply("gloo_avg")
        for module in (model.model.embed_tokens, *model.model.layers, model):
            torch.distributed.fsdp.fully_shard(
                module, mesh=mesh, reshard_after_forward=compat.torch_matches(">=2.7")
            )
        return model, torch.Tensor.backward, lambda each: each.grad.full_tensor()
    from deepspeed_on_cpu import prepare_deepspeed

    prepare_deepspeed()
    import deepspeed

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**4}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    return engine, engine.backward, deepspeed.utils.safe_get_full_grad


def in_parallel(how, replicas):
    """The ranks of a replica are not neighbours. Each replica has a batch of its own."""

    device, world = rank_device().type, dist.get_world_size()
    mesh = dist.init_device_mesh(device, (world // replicas, replicas), mesh_dim_names=("sequence", "data"))
    model, reference, handle = shared(
        tiny("llama", tie_word_embeddings=how != "fsdp2"), sequence_parallel=mesh["sequence"]
    )
    wrapped, backward, gradient_of = sharded(model, how, dist.init_device_mesh(device, (world,)))
    batches, own = (
        [here(batch(tokens=97 + 10 * each)) for each in range(replicas)],
        mesh.get_local_rank("data"),
    )
    backward(loss := wrapped(**batches[own]).loss)
    found = [loss.detach(), *map(gradient_of, model.parameters())]
    steps = [[each.clone() for each in step(reference, inputs)] for inputs in batches]
    wanted = [steps[own][0], *(sum(each) / replicas for each in list(zip(*steps, strict=True))[1:])]
    return relative_error(found, wanted), handle.report().blocks


@pytest.mark.cuda_critical
@pytest.mark.parametrize(
    ("how", "replicas"),
    [
        ("fsdp2", 2),
        # On torch 2.6 its blocks run outside graphs, through DeepSpeed's own linear layer.
        pytest.param("zero3", 1, marks=pytest.mark.every_release),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("ddp", 1), ("ddp", 2), ("fsdp2", 1), ("zero3", 2)]
        ),
    ],
)
def test_averaged_gradients_are_those_of_one_process(how, replicas):
    if how == "zero3":
        pytest.importorskip("deepspeed")
    for found, blocks in run_ranks(in_parallel, how, replicas, world=2 * replicas):
        assert found < TOLERANCE
        assert blocks == {"attention saved" if HAS_GRAPHS else "checkpointed": 2}


def z_loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none") + logits.logsumexp(-1) ** 2


def read_the_outputs():
    model, reference, _ = shared(tiny("llama"))
    inputs = here(batch(tokens=97))
    unlabelled, caught = {name: each for name, each in inputs.items() if name != "labels"}, []
    with pytest.raises(RuntimeError, match="keep_logits=True"):
        model(**inputs).logits.float().sum()

    def of_all_outputs(output):
        return output.logits.div_(2).square().mean() + sum(
            each.square().mean() for each in output.hidden_states
        )

    asking = unlabelled | {"output_hidden_states": True}
    errors = [
        relative_error(averaged(step(model, asking, of_all_outputs)), step(reference, asking, of_all_outputs))
    ]
    assert type(model(**asking).hidden_states[1]) is torch.Tensor

    mapped = compat.huggingface.map_logits(z_loss, model, unlabelled, inputs["labels"]).loss
    wanted = z_loss(reference(**unlabelled).logits.flatten(0, 1), inputs["labels"].flatten())
    errors.append((mapped.flatten() - wanted).abs().max().item())

    with model.model.norm.register_forward_hook(lambda _, __, output: caught.append(output)):
        model(**inputs)
    assert caught[0].shape == (2, 97, 64)
    with pytest.raises(RuntimeError, match="the model's call has ended"):
        caught[0].tolist()

    embeddings = (
        torch.randn(2, 97, 64, generator=torch.Generator().manual_seed(0)).to(rank_device()).requires_grad_()
    )
    given = {"inputs_embeds": embeddings, "labels": inputs["labels"]}
    found, wanted = (torch.autograd.grad(each(**given).loss, embeddings)[0] for each in (model, reference))
    errors.append(((found - wanted).norm() / wanted.norm()).item())

    output = model(**inputs, output_hidden_states=True)
    output.hidden_states[-1].retain_grad()
    with pytest.raises(RuntimeError, match="hidden_states cannot be watched"):
        output.loss.backward()

    with torch.inference_mode():
        losses = [
            each.eval()(**{name: each.clone() for name, each in inputs.items()}).loss
            for each in (model, reference)
        ]
    errors.append(abs(losses[0] - losses[1]).item())
    if dist.get_rank() == 0:  # and no other
        prompt = inputs["input_ids"][1:, :20]
        assert torch.equal(
            *(each.generate(prompt, max_new_tokens=3, do_sample=False) for each in (model, reference))
        )
    return errors


def test_outputs_are_whole_or_raise():
    for errors in run_ranks(read_the_outputs):
        assert max(errors) < TOLERANCE


def disagree():
    model, _, handle = shared(tiny("llama", layers=1), backend="eager")
    inputs, is_second, messages = here(batch()), dist.get_rank() == 1, []

    def fails(inputs):
        with pytest.raises(RuntimeError, match="the ranks that share a sequence differ") as raised:
            model(**inputs)
        messages.append(str(raised.value))

    labels = inputs["labels"].clone()
    labels[1, 50] += is_second
    fails(inputs | {"labels": labels})
    fails(here(batch("none", tokens=3 if is_second else 96)))
    with model.model.embed_tokens.register_forward_hook(
        lambda _, __, output: (is_second and output.max() and None) or None
    ):
        fails(inputs)
    handle.remove()
    shared(model, recompute_attention=is_second, backend=without_kernels if is_second else "eager")
    if HAS_GRAPHS:
        fails(inputs)
    return messages


def test_ranks_that_disagree_all_raise_with_the_cause():
    first, second = run_ranks(disagree, timeout=120)
    causes = ["the batch's labels", "the batch's attention_mask", "gather a tensor's tokens for max"]
    assert first == second
    for message, cause in zip(first, causes + ["how block 0 runs"] * HAS_GRAPHS, strict=True):
        assert cause in message


def compile_at_different_moments():
    model, reference, _ = shared(tiny("llama", layers=1))
    errors = []
    for tokens in (97, 110, 121):
        if dist.get_rank() == 1 and tokens == 121:
            torch.compiler.reset()
            time.sleep(1)
        errors.append(error(model, reference, batch(tokens=tokens)))
    return errors


@pytest.mark.slow
def test_ranks_may_compile_at_different_moments():
    for errors in run_ranks(compile_at_different_moments, timeout=200):
        assert max(errors) < TOLERANCE


def fail_on_one_rank():
    model, _, _ = shared(tiny("llama"), backend="eager")

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_pre_hook(
        run_out_of_memory if dist.get_rank() else lambda *_: None
    ):
        try:
            return model(**here(batch())).loss
        except torch.OutOfMemoryError:  # a loop that skips the batch
            return model(**here(batch())).loss


def test_a_rank_that_fails_gives_no_rank_a_loss():
    with pytest.raises(Exception, match="the ranks that share a sequence differ"):
        run_ranks(fail_on_one_rank, timeout=120)


def with_dropout():
    """Every token is the same, so only dropout tells one from another."""
    changes = {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "rotary_dim": 0}
    model, _, _ = shared(tiny("phi", layers=1, **changes))
    torch.nn.init.zeros_(model.model.layers[0].self_attn.v_proj.weight)
    ids, found = torch.full((1, 64), 5, device=rank_device()), []
    for embeddings in (0.5, 0.0):
        model.model.embed_dropout.p = embeddings
        found.append(model(input_ids=ids, output_hidden_states=True).hidden_states[embeddings == 0][0])
    return [len(each.detach().unique(dim=0)) for each in found], torch.rand(()).item()


def test_dropout_differs_between_ranks_and_later_draws_do_not():
    first, second = run_ranks(with_dropout)
    assert first == second
    assert first[0] == [64, 64]


def peaks(ranks):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    compat.huggingface.compile(model, backend=without_kernels, sequence_parallel=ranks)
    ids = torch.randint(256, (1, 8192))
    model(input_ids=ids, labels=ids).loss.backward()
    gc.collect()
    training = peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), ids.device)
    with torch.no_grad():
        model.eval()(input_ids=ids, labels=ids)
        return training, peak_bytes(lambda: model(input_ids=ids, labels=ids), ids.device)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_GRAPHS or torch.cuda.is_available(), reason="it measures graphs on the CPU")
def test_four_ranks_peak_at_about_a_third_and_evaluate_in_less():
    ((alone, _),) = run_ranks(peaks, 1, world=1)
    for training, evaluation in run_ranks(peaks, 4, world=4):
        print(f"{training / 2**20:.1f} MiB, {training / alone:.2f} of one process's")
        assert training <= 0.36 * alone
        assert evaluation < 0.5 * training


@pytest.mark.parametrize(
    ("family", "attention", "ranks", "message"),
    [
        ("rwkv", None, 2, "RwkvBlock is recurrent"),
        ("llama", "flex_attention", 2, "attn_implementation="),
        ("llama", None, 3, "must divide the number of ranks, which is 4"),
        ("llama", None, 0, "a DeviceMesh or a number"),
        ("llama", None, True, "a DeviceMesh or a number"),
    ],
)
def test_what_cannot_be_split_is_refused_and_left_alone(family, attention, ranks, message, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    model = tiny(family, attention=attention)
    with pytest.raises(ValueError, match=message):
        compat.huggingface.compile(model, sequence_parallel=ranks)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_job_that_has_no_ranks_says_how_to_start_them():
    compat.huggingface.compile(model := tiny("llama"), sequence_parallel=2)
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        model(input_ids=(ids := torch.randint(VOCABULARY, (1, 16))), labels=ids)
