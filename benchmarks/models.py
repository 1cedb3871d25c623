"""One training step of today's kinds of model, and under TRL: ours against checkpointing, Liger and TRL.

On the CPU the models are small, in fp32. On CUDA, real or simulated, they have their published widths.
"""

import argparse
import functools
import gc
import importlib
import tempfile
from typing import Any, NamedTuple

import torch
import transformers

import compat.huggingface
from benchmarks.turns import compare, executed_flops, timed_step, worker
from examples import simulated_device
from examples.peak import peak_bytes

IS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if IS_CUDA else "cpu")


class Job(NamedTuple):
    family: str
    tokens: int
    sizes: dict[str, Any]
    # Liger's name for the family, if it is a peer.
    liger: str = ""
    has_trl: bool = False
    has_dora: bool = False


_SMALL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 8016}
_SMALL |= {"num_attention_heads": 2, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_GROUPED = _SMALL | {"num_key_value_heads": 1, "head_dim": 64}
_MIXER = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MIXER |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
_LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
_ON_THE_CPU = {
    "hybrid": Job("qwen3_5_text", 2048, _GROUPED | _MIXER),
    "gpt-oss": Job("gpt_oss", 2048, _GROUPED | _EXPERTS),
    "soft-cap": Job("gemma2", 2048, _GROUPED),
    "encoder": Job("modernbert", 2048, _SMALL | {"cls_token_id": 0, "sep_token_id": 2}),
    "dora": Job("llama", 2048, _GROUPED, has_dora=True),
    "llama": Job("llama", 2048, _GROUPED, has_trl=True),
}
_ON_CUDA = {
    "hybrid": Job("qwen3_5_text", 32768, {"num_hidden_layers": 32}, liger="qwen3_5", has_trl=True),
    # The peers' dense scores fit no longer sequence.
    "gpt-oss": Job("gpt_oss", 8192, {"num_hidden_layers": 2, "num_local_experts": 4}, "gpt_oss", True),
    "llama": Job("llama", 32768, _LLAMA_8B, has_trl=True),
}
JOBS = _ON_CUDA if IS_CUDA else _ON_THE_CPU
PEER = "checkpointing"


def contenders(job: Job) -> list[str]:
    liger, trl = ["checkpointing and Liger"] * bool(job.liger), ["TRL", "TRL and compat"] * job.has_trl
    return [PEER, *liger, "compat", "compat, recompute_attention", *trl]


def _build(job: Job) -> Any:
    config = transformers.AutoConfig.for_model(job.family, max_position_embeddings=131072, **job.sizes)
    is_encoder = job.family == "modernbert"
    kind = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    with DEVICE:
        model = kind.from_config(config, dtype=torch.bfloat16 if IS_CUDA else torch.float32)
    if simulated_device.is_simulated():  # the kernel for its gradient reads a count from the device
        model.get_input_embeddings().requires_grad_(False)
    if job.has_dora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(use_dora=True, target_modules="all-linear"))
    return model.train()


def _give_to_trl(model: Any) -> None:
    """`SFTTrainer` gives the model its head, and would switch checkpointing on as it starts."""
    trl, datasets, tokenizers = map(importlib.import_module, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="pad"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(folder, bf16=IS_CUDA, use_cpu=not IS_CUDA, report_to="none")
        rows = datasets.Dataset.from_dict({"input_ids": [[0, 1]]})
        trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    model.activation_checkpointing_enable({"use_reentrant": False})
    if simulated_device.is_simulated():  # it would read the number of labels from the device
        importlib.import_module("trl.trainer.utils")._use_triton = lambda _: False  # type: ignore[attr-defined]


def measure(job: Job, name: str) -> dict[str, Any]:
    simulated_device.configure()
    if simulated_device.is_simulated():
        transformers.masking_utils.find_packed_sequence_indices = lambda _: None
        # Each candidate would take the same time.
        importlib.import_module("triton.runtime.autotuner").Autotuner.prune_configs = lambda self, _: (
            self.configs[:1]
        )
    if "Liger" in name:
        getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{job.liger}")()
    torch.manual_seed(0)
    model, ids = _build(job), torch.randint(3, 8016, (1, job.tokens)).to(DEVICE)
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids.clone()}
    if "compat" in name:
        compat.huggingface.compile(model, recompute_attention=True if "recompute" in name else None)
    if "TRL" in name:
        _give_to_trl(model)
        batch["fused_lm_head"] = True
    elif PEER in name:
        model.activation_checkpointing_enable({"use_reentrant": False})
    worker["model"], worker["loss"] = model, lambda: model(**batch).loss
    timed_step()
    gc.collect()
    row = {"mib": peak_bytes(lambda: worker["loss"]().backward(), DEVICE) / 2**20, "flops": executed_flops()}
    if simulated_device.is_simulated():
        before = simulated_device.launches()
        timed_step()
        row["launches"] = simulated_device.launches() - before
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), metavar="JOB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = 0 if simulated_device.is_simulated() else arguments.rounds
    lines = [f"| Job | | Accumulating {'GiB' if IS_CUDA else 'MiB'} | FLOPs | Launches | Step s | Ratio |"]
    lines.append("|---" * 7 + "|")
    for title in arguments.only:
        job = JOBS[title]
        rows = compare(contenders(job), functools.partial(measure, job), rounds, one_at_a_time=IS_CUDA)
        for name, row in rows.items():
            peak, flops = row["mib"] / (1024 if IS_CUDA else 1), row["flops"] / rows[PEER]["flops"]
            time = f"{row['step_s']:.2f} | {row['step_s'] / rows[PEER]['step_s']:.2f}".replace("nan", "")
            lines.append(
                f"| {title} | {name} | {peak:.2f} | {flops:.2f} | {row.get('launches', '')} | {time} |"
            )
        print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
