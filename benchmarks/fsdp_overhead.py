"""Step time of a healthy FSDP2 job with `apply_all()`, as a ratio to stock torch in the same processes.

    python benchmarks/fsdp_overhead.py [--rounds N]

Each round times a stock step, a patched step and a second stock step of one model, in rotating order. The
figure is the median of the rounds' ratios. The second stock step, the control, shows the noise.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import compat

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ranks import rank_device, run_ranks

from compat.patches._fsdp_probe import let_fsdp_run_on_cpu


def sharded_llama(width: int = 32, layers: int = 2) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """A Hugging Face Llama with dropout, checkpointing and mixed precision, sharded over all ranks."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    let_fsdp_run_on_cpu()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(rank_device()).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    mesh = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2)


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, seed: int, length: int = 16
) -> float:
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    tokens = torch.randint(16, (2, length)).to(rank_device())
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def _time_rounds(rounds: int) -> dict[str, list[float]]:
    model, optimizer = sharded_llama(width=64, layers=4)
    seconds: dict[str, list[float]] = {"stock": [], "patched": [], "control": []}
    names = list(seconds)
    for number in range(rounds):
        for name in names[number % 3 :] + names[: number % 3]:
            if name == "patched":
                compat.apply_all(strict=True)
            train_step(model, optimizer, number, length=64)  # warms what the switch disturbed
            dist.barrier()
            start = time.perf_counter()
            train_step(model, optimizer, number, length=64)
            seconds[name].append(time.perf_counter() - start)
            compat.revert_all()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="Step time of FSDP2 with apply_all(), against stock torch.")
    parser.add_argument("--rounds", type=int, default=45)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    seconds = run_ranks(_time_rounds, rounds, timeout=600 + 5 * rounds)[0]
    print(f"torch {torch.__version__}, 2 ranks, {rounds} rounds")
    print(f"stock step: {statistics.median(seconds['stock']) * 1e3:.1f} ms")
    for name in ("patched", "control"):
        ratio = statistics.median(
            own / stock for own, stock in zip(seconds[name], seconds["stock"], strict=True)
        )
        print(f"{name} / stock: {ratio:.3f}")


if __name__ == "__main__":
    main()
