"""Peak memory alone, under Inductor: Hugging Face families with chunks, and a sweep of `peak_memory`."""

import argparse

import torch

import compat
from benchmarks.contenders import BASELINE, DEVICE, MODELS, build_model, contender
from compat.long_context import plans
from examples.peak import peak_bytes


def measure(model_name: str, name: str) -> float:
    torch.compiler.reset()
    compat.revert_all()
    checkpointing, set_up = contender(name)
    set_up()
    model = torch.compile(build_model(model_name, 4096, checkpointing).to(DEVICE), fullgraph=True)
    batch = [torch.randint(2048, (1, 4096), device=DEVICE) for _ in range(2)]
    model(*batch).backward()
    model.zero_grad()
    return peak_bytes(lambda: model(*batch).backward(), DEVICE) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["llama", "qwen3", "gpt2", "gpt_neox"])
    parser.add_argument("--limits", nargs="*", type=int, default=[600, 340, 165, 100, 80], metavar="MIB")
    arguments = parser.parse_args()
    torch._functorch.config.enable_autograd_cache = False  # a cached graph has no plan to show
    for model in arguments.models:
        baseline, ours = measure(model, BASELINE), measure(model, "min_cut, chunks")
        print(
            f"{model}: {baseline:.0f} MiB checkpointed, {ours:.0f} chunked, {ours / baseline:.2f}x",
            flush=True,
        )
    for limit in arguments.limits:
        peak = measure("reference", f"peak_memory={limit}MiB")
        print(f"limit {limit} MiB: measured {peak:.0f}; {plans()[-1]}", flush=True)


if __name__ == "__main__":
    main()
