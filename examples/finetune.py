"""Fine-tune SmolLM2-135M-Instruct on Python's reference manual with Trainer, with us and with checkpointing.

It downloads the model (270 MB), and needs `pip install '.[huggingface]' accelerate`.
"""

import argparse
import logging
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from peak import peak_bytes

import compat.huggingface


class MeasuringTrainer(transformers.Trainer):
    peak = 0

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.state.global_step < self.state.max_steps - 1:
            return super().training_step(*args, **kwargs)
        step, losses = super().training_step, []
        self.peak = peak_bytes(lambda: losses.append(step(*args, **kwargs)), self.args.device)
        return losses[0]


def finetune(name: str, tokens: int, steps: int, *, with_compat: bool) -> float:
    """Returns the peak MiB of the last step, without the weights and the optimizer's state."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    dataset = [{"input_ids": part, "labels": part} for part in text.split(tokens)[:-1]]

    handle = compat.huggingface.compile(model) if with_compat else None
    if not with_compat:
        # Newer releases of transformers deprecate the second name.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = MeasuringTrainer(model, arguments, train_dataset=dataset)
        trainer.train()
    if handle:
        print(handle)
    return trainer.peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=2)
    job = parser.parse_args()
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # on a CUDA toolkit with no GPU
    ours, theirs = (finetune(job.model, job.tokens, job.steps, with_compat=each) for each in (True, False))
    print(f"Peak memory: {ours:.0f} MiB with compat, {theirs:.0f} MiB with checkpointing")


if __name__ == "__main__":
    main()
