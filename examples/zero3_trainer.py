"""Train a small Llama with the Hugging Face Trainer and ZeRO-3, compiled as one graph.

    torchrun --nproc-per-node 2 examples/zero3_trainer.py

Without GPUs, set DS_ACCELERATOR=cpu. Nothing is downloaded.
"""

import argparse
import tempfile

import torch
import transformers

import compat.zero3

DEEPSPEED_CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**6},
}


class CompileZero3(transformers.TrainerCallback):
    """The Trainer builds its engine inside `train()`, so compile when training begins."""

    def __init__(self, trainer, **compile_arguments):
        self.trainer, self.compile_arguments = trainer, compile_arguments

    def on_train_begin(self, args, state, control, **kwargs):
        self.handle = compat.zero3.compile(self.trainer.model_wrapped, **self.compile_arguments)

    def on_train_end(self, args, state, control, **kwargs):
        self.handle.remove()


def train(backend, steps):
    """Learn to count, and return each step's loss. With no backend, stay eager."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    rows = [torch.arange(start, start + 16) for start in range(112)]
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = transformers.TrainingArguments(
            output_dir,
            deepspeed=DEEPSPEED_CONFIG,
            max_steps=steps,
            per_device_train_batch_size=4,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
        if backend:
            trainer.add_callback(CompileZero3(trainer, backend=backend, fullgraph=True))
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--steps", type=int, default=20)
    train(**vars(parser.parse_args()))
