"""Experts, LoRA and DPO under Inductor: in chunks, and with transformers' checkpointing."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import compat
from support import workloads


def experts(scale):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": scale.width // 2}
    model = workloads.hugging_face(
        scale, "qwen3_moe", attention=workloads.causal_only(), dtype=torch.bfloat16, **sizes
    )
    ids = torch.randint(scale.vocabulary, (1, scale.tokens))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def lora(scale):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, target_modules="all-linear")
    model = peft.get_peft_model(
        workloads.hugging_face(scale, "llama", attention=workloads.causal_only()), config
    )
    ids = torch.randint(scale.vocabulary, (1, scale.tokens))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def preference(scale):
    """DPO, on a chosen and a rejected row."""
    model = workloads.hugging_face(scale, "llama", attention=workloads.causal_only())
    ids, reference = torch.randint(scale.vocabulary, (2, scale.tokens)), torch.randn(2)
    is_answer = torch.arange(scale.tokens - 1).expand(2, -1) >= 100

    def loss():
        logits = model(input_ids=ids).logits[:, :-1].float()
        each_token = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
        chosen, rejected = (each_token * is_answer).sum(-1) - reference
        return -F.logsigmoid(0.1 * (chosen - rejected))

    return model, loss


JOBS = [experts, lora, preference]


def peak(job, scale, checkpointing):
    def workload(scale):
        model, loss = job(scale)
        if checkpointing:
            model.activation_checkpointing_enable()
            model.disable_input_require_grads()  # its hook breaks the graph, and only reentry needs it
        return model, torch.compile(loss, fullgraph=True)

    # transformers sets a context variable inside each layer.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        return workloads.measure(workload, scale)


def check(job, device):
    if torch.__version__ < "2.10":
        pytest.skip("this torch cannot compile transformers' checkpointing and experts as one graph")
    scale = workloads.Scale.on(device)
    scale = dataclasses.replace(scale, layers=4, vocabulary=max(scale.vocabulary, 16 * scale.width))
    checkpointed, _ = peak(job, scale, checkpointing=True)
    compat.apply("min_cut", chunk_tokens="auto")
    chunked, (plan,) = peak(job, scale, checkpointing=False)
    print(
        f"{job.__name__}: {checkpointed / 2**20:.0f} MiB checkpointed, {chunked / 2**20:.0f} chunked; {plan}"
    )
    assert chunked <= 0.8 * checkpointed
