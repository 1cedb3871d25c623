"""What the tests of `compat.huggingface` share."""

import copy
import logging

import pytest
import torch
import transformers
from peak import peak_bytes

import compat
import compat.huggingface
from support.tiny_models import HEADS, batch, step, tiny, without_kernels

CPU = torch.device("cpu")
# On torch 2.6 the CPU's fused attention takes no grouped queries, and dense scores would decide the peak.
FUSED = {"num_key_value_heads": HEADS} if compat.torch_matches("<2.7") else {}
needs_states = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_conv_state"), reason="this transformers reads its caches' layers"
)


def hybrid(family="qwen3_5_text", **changes):
    """Its state decays slowly, so that a lost one shows."""
    model = tiny(family, initializer_range=0.1, **changes)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(weight, -6.0)
    return model


def compiled(model, **options):
    """The model, an eager copy, and the handle."""
    reference = copy.deepcopy(model)
    settings = {"backend": without_kernels, "chunk_tokens": 32} | options
    return model, reference, compat.huggingface.compile(model, **settings)


def checkpointed(model, **options):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(**options)
    return model


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name.startswith("compat"))
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def peak_of(model, inputs):
    step(model, inputs)
    model.zero_grad()
    return peak_bytes(lambda: model(**inputs).loss.backward(), CPU)


def adapted(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    usual = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).train()


def on_the_floor(model, **options):
    """With a backend that makes no plan, so that every block runs under our checkpoint."""
    return compiled(model, backend="eager", **options)


def packed(lengths, left=0, right=0, first=0):
    """One row of documents with a mask, and the documents as batches of their own."""
    ids = batch("none", left + sum(lengths) + right, rows=1)["input_ids"]
    positions = torch.cat([torch.arange(first, first + length) for length in lengths])
    positions, mask = (
        torch.nn.functional.pad(x, (left, right))[None] for x in (positions, positions * 0 + 1)
    )
    labels = ids.masked_fill((mask == 0) | (positions == first), -100)
    apart = [
        {"input_ids": each, "labels": each} for each in ids[:, left:][:, : sum(lengths)].split(lengths, 1)
    ]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}, apart


def step_apart(model, documents):
    """As `step`, with the mean over the tokens of all documents."""
    counts = [each["labels"].shape[1] - 1 for each in documents]

    def of_the_rest(first):
        outputs = [first, *(model(**each) for each in documents[1:])]
        return sum(each.loss * count for each, count in zip(outputs, counts, strict=True) if count) / sum(
            counts
        )

    return step(model, documents[0], of_the_rest)
