"""`compat.zero3` beside DeepSpeed's own CUDA streams, as the first of two ranks."""

import collections
import functools
import logging
import os

import pytest
import torch
import torch.distributed as dist
from deepspeed_on_cpu import prepare_deepspeed
from support.ranks import run_ranks
from support.zero3 import Stack, compile_engine, features, make_engine
from torch.cuda import _sanitizer

from simulated_cuda.device import join_fake_group, running_counts

pytest.importorskip("deepspeed")

FP16, BF16 = {"fp16": {"enabled": True}}, {"bf16": {"enabled": True}}
OFFLOAD = {name: {"device": "cpu", "pin_memory": True} for name in ("offload_param", "offload_optimizer")}
ENGINES = {
    "fp16": FP16,
    "bf16": BF16,
    "bf16 with an overflow check": {"bf16": {"enabled": True, "check_grad_overflow": True}},
    "fp16 without overlap": {**FP16, "zero": {"overlap_comm": False}},
    "fp16 with offload": {**FP16, "zero": OFFLOAD},
    "bf16 with offload and accumulation": {**BF16, "zero": OFFLOAD, "gradient_accumulation_steps": 2},
    "bf16 with a direct use": {**BF16, "zero": {"reduce_bucket_size": 16}, "gradient_accumulation_steps": 2},
}


def join_as_first_of_two():
    dist.destroy_process_group()
    os.environ.update(WORLD_SIZE="2")
    join_fake_group(0, 2)
    prepare_deepspeed()


def loss_of(engine, step, direct_use=False):
    loss = engine(features(step).to(next(engine.parameters()).dtype)).float().sum()
    if direct_use:  # DeepSpeed reduces this share of the gradient itself, on its own stream
        loss = loss + sum(layer.bias.sum() for layer in engine.module.layers)
    return loss


def describe(race):
    def place(access):
        callers = [f for f in access.stack_trace if "/torch/" not in f.filename and f.name != "_launch"]
        return f"{access.type.name} at {callers[-1].filename}:{callers[-1].lineno}"

    return f"{place(race.previous_access)}, then {place(race.current_access)}"


class Watcher:
    """Torch's stream sanitizer. It collects races, since raising would leave DeepSpeed half-way."""

    def __init__(self):
        self.races, self.latest_copy = [], None
        _sanitizer.logger.setLevel(logging.ERROR)
        _sanitizer.enable_cuda_sanitizer()
        self._handler = _sanitizer.cuda_sanitizer.dispatch.event_handler
        self._handler._handle_kernel_launch = functools.partial(
            self._launch, self._handler._handle_kernel_launch
        )

    def _launch(self, check, stream, read, written, outputs, operator, aliases):
        self.races += check(stream, read, written, outputs, operator, aliases)
        if operator.name == "aten::copy_":
            self.latest_copy = stream, self._handler.seq_num
        return []

    def host_has_waited_for_the_latest_copy(self):
        stream, number = self.latest_copy
        return self._handler.syncs.host_sync_state.get(stream, -1) >= number


def watch_each_engine():
    join_as_first_of_two()
    watcher, findings = Watcher(), {}
    for name, options in ENGINES.items():
        engine = make_engine(Stack(depth=4), **options)
        compile_engine(engine, backend="eager")
        torch.cuda.synchronize()
        watcher.races.clear()
        delivered = []
        for step in range(2):
            engine.backward(loss_of(engine, step, direct_use="direct" in name))
            delivered.append(watcher.host_has_waited_for_the_latest_copy())
            engine.step()
        findings[name] = {"races": sorted(set(map(describe, watcher.races))), "delivered": delivered}
    return findings


@pytest.fixture(scope="module")
def findings():
    return run_ranks(watch_each_engine, world=1)[0]


@pytest.mark.parametrize("name", ENGINES)
def test_the_stream_sanitizer_finds_no_race(name, findings):
    assert findings[name]["races"] == []


@pytest.mark.parametrize("name", [name for name in ENGINES if "offload" in name])
def test_offloaded_gradients_have_reached_the_host_when_backward_returns(name, findings):
    assert findings[name]["delivered"] == [True, True]


def count_collectives_between_waits():
    from compat.zero3 import _buckets

    join_as_first_of_two()
    engine = make_engine(Stack(depth=24), {"stage3_prefetch_bucket_size": 256, "reduce_bucket_size": 256})
    compile_engine(engine, backend="eager")
    for step in range(3):  # until the collectives are replayed, each vote makes the host wait
        engine.backward(loss_of(engine, step))
        engine.step()
    issued = {"_all_gather": collections.Counter(), "_reduce_scatter": collections.Counter()}

    def counted(name, collective, *args, **kwargs):
        so_far = running_counts()
        issued[name][so_far.host_syncs + so_far.event_waits] += 1
        return collective(*args, **kwargs)

    for name in issued:
        setattr(_buckets, name, functools.partial(counted, name, getattr(_buckets, name)))
    engine.backward(loss_of(engine, 3))
    return [list(between_waits.values()) for between_waits in issued.values()]


def test_the_host_runs_only_a_few_collectives_ahead_of_the_device():
    for between_waits in run_ranks(count_collectives_between_waits, world=1)[0]:
        assert sum(between_waits) >= 24
        assert max(between_waits) <= 2
