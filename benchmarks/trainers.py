"""The peak and the loss of a first step under TRL's trainers at their defaults, with us and without."""

import argparse
import functools
import importlib
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import compat.huggingface
from benchmarks.turns import compare
from examples.peak import peak_bytes

TRAINERS = ("SFT", "DPO", "GRPO")
_GENERATED = 16


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(each) % 7 for each in completion_ids]


def _trainer(kind: str, model: Any, tokenizer: Any, tokens: int, folder: str) -> Any:
    """It trains on Python's reference manual, with the smallest batch."""
    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    ids = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 1, "use_cpu": not torch.cuda.is_available()}
    arguments: dict[str, Any] = {"processing_class": tokenizer}
    if kind == "GRPO":
        row = {"prompt": tokenizer.decode(ids[: tokens - _GENERATED])}
        settings |= {
            "per_device_train_batch_size": 2,
            "num_generations": 2,
            "max_completion_length": _GENERATED,
        }
        arguments["reward_funcs"] = _reward
    else:
        parts = (tokenizer.decode(ids[start:][:tokens]) for start in (0, tokens))
        row = {"prompt": "Python:\n", "chosen": next(parts), "rejected": next(parts)}
        row, settings["max_length"] = row if kind == "DPO" else {"text": row["chosen"]}, tokens
    config = getattr(trl, f"{kind}Config")(folder, **settings)
    dataset = datasets.Dataset.from_list([row])
    return getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=dataset, **arguments)


def measure(job: argparse.Namespace, kind: str, name: str) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    if name == "compat":
        compat.huggingface.compile(model)
    row = {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(
            kind, model, transformers.AutoTokenizer.from_pretrained(job.model), job.tokens, folder
        )
        training_step = trainer.training_step

        def measured(*args: Any) -> torch.Tensor:
            losses = []
            row["mib"] = peak_bytes(lambda: losses.append(training_step(*args)), trainer.args.device) / 2**20
            return losses[0]

        trainer.training_step = measured
        trainer.train()
    return row | trainer.state.log_history[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    job = parser.parse_args()
    lines = ["| Trainer | | Peak MiB | Loss | Gradient's norm |", "|---" * 5 + "|"]
    for kind in job.only:
        rows = compare(["TRL", "compat"], functools.partial(measure, job, kind), 0, one_at_a_time=True)
        for name, row in rows.items():
            lines.append(
                f"| {kind} | {name} | {row['mib']:.0f} | {row['loss']:.4f} | {row['grad_norm']:.4f} |"
            )
        print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
