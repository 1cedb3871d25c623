"""Project Llama-3-8B's peak on fake tensors, and time the planner against the model's depth."""

import argparse
import dataclasses
import time
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from compat.long_context import Plan, _planner, project
from examples.llama import Config, Llama

LLAMA_3_8B = Config(
    layers=32, hidden=4096, feed_forward=14336, heads=32, kv_heads=8, vocabulary=128256, sequence=32768
)


def plan(config: Config, **options: Any) -> tuple[Plan, float]:
    """The plan, and the processor seconds of partitioning and planning, without those of tracing."""
    with FakeTensorMode():
        model = Llama(config)
        inputs = [torch.zeros(1, config.sequence, dtype=torch.long) for _ in range(2)]
    choose, seconds = _planner.choose, []

    def timed_choose(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        chosen = choose(*args, **kwargs)
        seconds.append(time.process_time() - start)
        return chosen

    with mock.patch.object(_planner, "choose", timed_choose):
        return project(model, inputs, **options), seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="*", default=[8, 80])
    depths = parser.parse_args().depths
    torch.set_default_dtype(torch.bfloat16)
    stock = {"min_sequence": 2**30}
    for layers in depths:
        config = dataclasses.replace(LLAMA_3_8B, layers=layers)
        ours, torchs = plan(config, chunk_tokens=256)[1], plan(config, **stock)[1]
        print(
            f"{layers} layers: planned in {ours:.1f} s, {ours / layers:.3f} s a layer; stock {torchs:.1f} s"
        )
    print("Llama-3-8B, 32k tokens, bf16. A projection, not a measurement:")
    chunks: dict[str, Any] = {"chunk_tokens": "auto"}
    for options in (stock, {}, chunks, chunks | {"recompute_attention": True}):
        print(f"  {plan(LLAMA_3_8B, **options)[0]}", flush=True)


if __name__ == "__main__":
    main()
