"""One training step of a Hugging Face Llama, called in the ordinary way: ours against its peers.

On the CPU the model is small, in fp32. On CUDA, real or simulated, it is Llama-3-8B in bf16.
"""

import argparse
import functools
import gc
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import peers
from benchmarks.turns import Rows, compare, draw, executed_flops, timed_step, worker
from examples import simulated_device
from examples.peak import peak_bytes

IS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if IS_CUDA else "cpu")
TOKENS, LAYERS = (32768, 32) if IS_CUDA else (4096, 6)
WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY = (
    (4096, 14336, 32, 8, 128256) if IS_CUDA else (128, 512, 2, 1, 8016)
)
CONTENDERS = peers.ON_ANY_DEVICE | (peers.ON_CUDA if IS_CUDA else peers.ON_THE_CPU)


def stock_flops(layers: int) -> int:
    """Of a step that recomputes nothing, counted as `executed_flops` counts."""
    weights = layers * WIDTH * (2 * WIDTH + 2 * WIDTH * KV_HEADS // HEADS + 3 * FEED_FORWARD)
    return 6 * TOKENS * (weights + WIDTH * VOCABULARY) + layers * 14 * TOKENS**2 * WIDTH


def build(layers: int) -> Any:
    config = transformers.LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=FEED_FORWARD,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        max_position_embeddings=TOKENS,
        use_cache=False,
    )
    with DEVICE:
        dtype = torch.bfloat16 if IS_CUDA else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if simulated_device.is_simulated():  # the kernel for its gradient reads a count from the device
        model.get_input_embeddings().requires_grad_(False)
    return model


def measure(layers: int, name: str) -> dict[str, Any]:
    simulated_device.configure()
    torch.manual_seed(0)
    ids = torch.randint(VOCABULARY, (1, TOKENS)).to(DEVICE)
    batch = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}
    if simulated_device.is_simulated():
        # No code can read a mask there, nor find that the positions are those of one sequence.
        del batch["attention_mask"]
        transformers.masking_utils.find_packed_sequence_indices = lambda _: None
    worker["model"], worker["loss"] = CONTENDERS[name](functools.partial(build, layers), batch)
    timed_step()
    worker["model"].zero_grad()

    def peak_mib() -> float:
        gc.collect()
        return peak_bytes(lambda: worker["loss"]().backward(), DEVICE) / 2**20

    return {"peak_mib": peak_mib(), "accumulating_mib": peak_mib(), "flops": executed_flops()}


def print_table(rows: Rows, layers: int) -> None:
    peer = rows.get(peers.PEER) or next(iter(rows.values()))
    unit, divisor = ("GiB", 1024) if IS_CUDA else ("MiB", 1)
    print(f"| | Peak {unit} | Ratio | Accumulating | Ratio | Extra FLOPs | Step s | Ratio |")
    print("|---" * 8 + "|")
    for name, row in rows.items():
        peaks = [
            f"{row[key] / divisor:.2f} | {row[key] / peer[key]:.3f}"
            for key in ("peak_mib", "accumulating_mib")
        ]
        time = f"{row['step_s']:.2f} | {row['step_s'] / peer['step_s']:.2f}".replace("nan", "")
        print(f"| {name} | {' | '.join(peaks)} | {row['flops'] / stock_flops(layers) - 1:.1%} | {time} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="for the chart and the JSON")
    arguments = parser.parse_args()
    rounds = 0 if simulated_device.is_simulated() else arguments.rounds
    rows = compare(
        arguments.only, functools.partial(measure, arguments.layers), rounds, one_at_a_time=IS_CUDA
    )
    device = "simulated CUDA" if simulated_device.is_simulated() else DEVICE.type
    release = torch.__version__.partition("+")[0]
    title = f"Llama, {arguments.layers} layers, {TOKENS} tokens, torch {release}, {device}"
    print(title)
    print_table(rows, arguments.layers)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "huggingface.json").write_text(json.dumps(rows, indent=2))
    if not simulated_device.is_simulated():
        draw(rows, lambda name: name.startswith("compat"), title, arguments.output / "huggingface.png")


if __name__ == "__main__":
    main()
