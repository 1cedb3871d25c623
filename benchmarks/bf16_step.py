"""A training step on a GPU: a Hugging Face Llama with Llama-3-8B's widths in bf16, on a padded batch.

Exits with 1 if `apply_all()` has a higher peak than stock, or a gradient further from eager's.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch._functorch.config
import transformers

import compat
from compat.long_context import plans
from examples import simulated_device
from examples.peak import peak_bytes

GIB = 2**30
TIMED_STEPS = 3
SIMULATED = simulated_device.is_simulated()


@dataclass(frozen=True)
class Row:
    name: str
    peak: int
    predicted_peak: int | None
    first_step_seconds: float
    step_seconds: float
    gradient_error: float

    def __str__(self) -> str:
        predicted = "" if self.predicted_peak is None else f"{self.predicted_peak / GIB:.1f}"
        cells = [self.name, f"{self.peak / GIB:.1f}", predicted, f"{self.first_step_seconds:.0f}"]
        cells += ["", ""] if SIMULATED else [f"{self.step_seconds:.3f}", f"{self.gradient_error:.1e}"]
        return f"| {' | '.join(cells)} |"


def build(layers: int, tokens: int) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    config = transformers.LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        num_hidden_layers=layers,
        max_position_embeddings=tokens,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        ids = torch.randint(config.vocab_size, (1, tokens))
    if SIMULATED:  # the eager kernel for this gradient reads a count back from the device
        model.get_input_embeddings().requires_grad_(False)
    mask = torch.ones_like(ids)
    mask[:, -100:] = 0
    return model, {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


class Bench:
    """The first contender's gradients are the reference for the others."""

    def __init__(self, layers: int, tokens: int) -> None:
        self.model, self._batch = build(layers, tokens)
        self._reference: list[torch.Tensor] = []

    def measure(self, name: str, forward: Callable[..., transformers.utils.ModelOutput]) -> Row:
        def step() -> float:
            self.model.zero_grad()
            start = time.perf_counter()
            forward(**self._batch).loss.backward()
            torch.cuda.synchronize()
            return time.perf_counter() - start

        earlier_plans = len(plans())
        first_step = step()
        self.model.zero_grad()
        gc.collect()
        peak = peak_bytes(step, torch.device("cuda"))
        seconds = statistics.median(step() for _ in range(TIMED_STEPS))
        predicted = max((plan.predicted_peak for plan in plans()[earlier_plans:]), default=None)
        row = Row(name, peak, predicted, first_step, seconds, self._gradient_error())
        print(row, flush=True)
        return row

    def measure_compiled(self, name: str) -> Row:
        row = self.measure(name, torch.compile(self.model))
        torch.compiler.reset()
        return row

    def _gradient_error(self) -> float:
        """The worst relative error over the parameters."""
        gradients = [param.grad for param in self.model.parameters() if param.requires_grad]
        self._reference = self._reference or gradients
        errors = [
            (got.float() - want).norm() / want.float().norm()
            for got, want in zip(gradients, self._reference, strict=True)
        ]
        return torch.stack(errors).max().item()


def faults(row: Row, stock: Row) -> list[str]:
    found = []
    if row.peak > 1.02 * stock.peak:
        found.append(f"{row.name}: the peak is {row.peak / stock.peak:.2f} times stock's")
    # Stock's own error is bf16's rounding. Written with `not`, so that a NaN fails.
    if not SIMULATED and not row.gradient_error <= max(2 * stock.gradient_error, 0.01):
        found.append(f"{row.name}: the gradient is more than twice as far from eager's as stock's")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--chunk-tokens", type=int, default=4096)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    simulated_device.configure()
    torch._functorch.config.enable_autograd_cache = False  # a cached graph has no plan to show

    print(f"{arguments.layers} layers, {arguments.tokens} tokens, on {torch.cuda.get_device_name()}\n")
    peak = "Simulated peak GiB" if SIMULATED else "Peak GiB"
    print(f"| | {peak} | Predicted | First step s | Step s | Gradient error |\n{'|---' * 6}|", flush=True)
    bench = Bench(arguments.layers, arguments.tokens)
    bench.measure("eager", bench.model)
    stock = bench.measure_compiled("stock torch.compile")
    compat.apply_all(strict=True)
    ours = [bench.measure_compiled("apply_all()")]
    compat.apply("min_cut", chunk_tokens=arguments.chunk_tokens)
    ours.append(bench.measure_compiled(f"with chunk_tokens={arguments.chunk_tokens}"))
    print("", *plans(), sep="\n")
    if found := [fault for row in ours for fault in faults(row, stock)]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
