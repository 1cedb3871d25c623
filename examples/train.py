"""Train a small Llama-style model on long sequences, with the patches and without, and compare the peaks."""

import argparse
import logging
from typing import Any

import torch
from llama import Config, Llama
from peak import peak_bytes

import compat


def train(config: Config, steps: int) -> float:
    """Returns the peak MiB of a forward and backward pass."""
    torch.compiler.reset()
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model: Any = torch.compile(Llama(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = torch.randint(config.vocabulary, (1, config.sequence + 1), device=device)
    ids, labels = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    for step in range(1, steps + 1):
        loss = model(ids, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"  step {step}: loss {loss.item():.4f}", flush=True)
    return peak_bytes(lambda: model(ids, labels).backward(), device) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--chunk-tokens",
        type=lambda text: text if text == "auto" else int(text),
        help="also run the blocks and the loss in chunks: auto, or a number of tokens",
    )
    arguments = parser.parse_args()
    config = Config(layers=arguments.layers)
    logging.getLogger("compat").addHandler(logging.StreamHandler())
    logging.getLogger("compat.min_cut").setLevel(logging.INFO)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # on a CUDA toolkit with no GPU

    compat.apply("min_cut", chunk_tokens=arguments.chunk_tokens)
    print(compat.apply_all(strict=True))
    print(f"\nPatched, sequence {config.sequence} (the first step compiles)", flush=True)
    patched = train(config, arguments.steps)

    compat.revert_all()
    print("Stock torch", flush=True)
    stock = train(config, arguments.steps)
    print(f"\nPeak memory: {patched:.0f} MiB patched, {stock:.0f} MiB stock ({patched / stock:.2f}x)")


if __name__ == "__main__":
    main()
