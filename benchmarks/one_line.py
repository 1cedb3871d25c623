"""The one line on a GPU, as users have it: a `from_pretrained` Llama in bf16, on padded and packed batches.

Exits with 1 if it peaks above checkpointing, or if its gradients are further from fp32's than eager's are.
"""

import argparse
import functools
import gc
import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import compat.huggingface
from examples import simulated_device
from examples.peak import peak_bytes

Batch = dict[str, torch.Tensor]
TIMED_STEPS = 5
# Times eager's own, which is bf16's rounding.
MOST_ERROR = 1.5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Row(NamedTuple):
    peak: int
    first_seconds: float
    seconds: float
    gradient_error: float


def save_a_model(folder: str, layers: int, width: int) -> None:
    """With the proportions of Llama-3-8B, and random weights, as the host may have no network."""
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": width * 501 // 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, max_position_embeddings=2**17, **sizes, **heads
    )
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def batches(tokens: int, vocabulary: int) -> dict[str, Batch]:
    """Both have `tokens` positions. Stock keeps the packed documents apart, as there is no mask or cache."""
    generator, rows = torch.Generator().manual_seed(0), 8
    ids = torch.randint(vocabulary, (rows, tokens // rows), generator=generator)
    lengths = torch.randint(ids.shape[1] // 4, ids.shape[1], (rows, 1), generator=generator)
    mask = (torch.arange(ids.shape[1]) < lengths).long()
    positions = torch.cat([torch.arange(int(length)) for length in lengths.repeat(4, 1)])[None, : ids.numel()]
    row = ids.view(1, -1)
    found = {
        "padded": {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)},
        "packed": {
            "input_ids": row,
            "position_ids": positions,
            "labels": row.masked_fill(positions == 0, -100),
        },
    }
    return {name: {key: each.to(DEVICE) for key, each in batch.items()} for name, batch in found.items()}


def checkpointing(model: Any) -> None:
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def liger(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    checkpointing(model)
    apply_liger_kernel_to_llama(model=model)


def load(folder: str, prepare: Callable[[Any], object], lora_rank: int, dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, dtype=dtype)
    prepare(model)
    if lora_rank:
        peft = importlib.import_module("peft")
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=lora_rank, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    return model.train()


def step(model: Any, batch: Batch) -> float:
    model.zero_grad()
    start = time.perf_counter()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def gradients(model: Any) -> list[torch.Tensor]:
    return [each.grad for each in model.parameters() if each.requires_grad]


def exact_gradients(model: Any, batch: Batch) -> list[torch.Tensor]:
    step(model, batch)
    return [each.bfloat16() for each in gradients(model)]  # the device has no room for them in fp32


def measure(model: Any, batch: Batch, exact: list[torch.Tensor]) -> Row:
    first = step(model, batch)
    model.zero_grad()
    gc.collect()
    peak = peak_bytes(lambda: step(model, batch), DEVICE)
    seconds = statistics.median(step(model, batch) for _ in range(TIMED_STEPS))
    pairs = zip(gradients(model), exact, strict=True)
    errors = [(got.float() - want).norm() / want.float().norm() for got, want in pairs]
    return Row(peak, first, seconds, torch.stack(errors).max().item())


def faults(rows: dict[tuple[str, str], Row]) -> list[str]:
    found = []
    for (name, kind), row in rows.items():
        if name.startswith("compat") and row.peak > rows["checkpointing", kind].peak:
            found.append(f"{name}, {kind}: the peak is above checkpointing's")
        allowed = MOST_ERROR * rows["eager", kind].gradient_error
        # Written with `not`, so that a NaN fails.
        if name.startswith("compat") and not row.gradient_error <= allowed:
            found.append(f"{name}, {kind}: a gradient is {row.gradient_error:.1%} off")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--lora-rank", type=int, default=0, help="train adapters on all linear layers")
    arguments = parser.parse_args()
    if simulated_device.is_simulated():
        parser.error("it needs values and times, which the simulated device lacks")
    contenders: dict[str, Callable[[Any], object]] = {
        "eager": lambda _: None,
        "checkpointing": checkpointing,
        "compat": compat.huggingface.compile,
        "compat, recompute_attention": functools.partial(
            compat.huggingface.compile, recompute_attention=True
        ),
    }
    if DEVICE.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        contenders["checkpointing and Liger"] = liger  # last, as it patches transformers for good
    print(f"{arguments.layers} layers of width {arguments.width}, {arguments.tokens} tokens, on {DEVICE}\n")
    columns = "Batch | Peak MiB | First step s | Step s | Ratio to checkpointing | Gradient error"
    print(f"| | {columns} |\n{'|---' * 7}|", flush=True)
    rows: dict[tuple[str, str], Row] = {}
    with tempfile.TemporaryDirectory() as folder:
        save_a_model(folder, arguments.layers, arguments.width)
        model = load(folder, checkpointing, arguments.lora_rank, torch.float32)
        inputs = batches(arguments.tokens, model.config.vocab_size)
        exact = {kind: exact_gradients(model, batch) for kind, batch in inputs.items()}
        for name, prepare in contenders.items():
            model = load(folder, prepare, arguments.lora_rank, torch.bfloat16)
            # Neither the last model's memory nor its sizes may bear on this one.
            torch.compiler.reset()
            gc.collect()
            for kind, batch in inputs.items():
                row = rows[name, kind] = measure(model, batch, exact[kind])
                peer = rows.get(("checkpointing", kind))
                cells = [
                    name,
                    kind,
                    f"{row.peak / 2**20:.0f}",
                    f"{row.first_seconds:.0f}",
                    f"{row.seconds:.3f}",
                ]
                cells += [f"{row.seconds / peer.seconds:.2f}" if peer else "", f"{row.gradient_error:.1e}"]
                print(f"| {' | '.join(cells)} |", flush=True)
    if found := faults(rows):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
