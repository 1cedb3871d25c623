import logging

import pytest
import torch
from llama import Config, Llama
from peak import peak_bytes
from support.compiling import Partitioned, error_against_eager
from support.decoders import Shape, build
from torch._subclasses.fake_tensor import FakeTensorMode

import compat
from compat.long_context import plans, project
from compat.long_context._options import parse_bytes

SMALL = Config(layers=2, hidden=32, feed_forward=96, heads=2, kv_heads=2, vocabulary=256, sequence=1024)


@pytest.mark.parametrize(
    ("size", "count"), [(5, 5), ("5", 5), ("120MiB", 120 * 2**20), (" 1.5 gb", 15 * 10**8)]
)
def test_sizes(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize(
    "options",
    [
        {"min_sequence": "long"},
        {"chunk_tokens": 0},
        {"chunk_tokens": True},
        {"chunk_tokens": "automatic"},
        {"recompute_attention": "yes"},
        {"peak_memory": "12 parsecs"},
        {"peak_memory": 0.5},
        {"peak_memory": "9" * 400},
        {"peak_memory": 10**400},
        {"chunk_tokens": 10**400},
        {"chunks": 4},
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options):
    compat.apply("min_cut", min_sequence=7)
    with pytest.raises(ValueError, match=next(iter(options))):
        compat.apply("min_cut", **options)
    assert compat.status()["min_cut"].options["min_sequence"] == 7


def test_peak_memory_takes_the_cheapest_plan_that_fits(device, caplog):
    model = Llama(SMALL).to(device)
    inputs = [torch.randint(256, (1, 1024), device=device) for _ in range(2)]
    chosen, peaks, limit = [], [], 2**40
    for step in range(3):
        compat.apply("min_cut", min_sequence=1024, peak_memory=limit)
        compiled = Partitioned(model)
        compiled(*inputs).backward()
        model.zero_grad()
        chosen.append(plans()[-1])
        peaks.append(peak_bytes(lambda run=compiled: run(*inputs).backward(), device))
        assert chosen[-1].predicted_peak <= limit
        limit = peaks[0] // 3 if step else peaks[0] - 2**18
    assert chosen[0].strategy == "stock"
    assert chosen[-1].chunk_tokens
    assert peaks == sorted(peaks, reverse=True)
    assert peaks == pytest.approx([plan.predicted_peak for plan in chosen], rel=0.15)
    assert "no plan fits" not in caplog.text


def test_an_impossible_limit_takes_the_smallest_plan_and_warns(device, caplog):
    compat.apply("min_cut", min_sequence=16, peak_memory=1)
    model, inputs = build(Shape(sequence=64, layers=1), device)
    Partitioned(model)(*inputs)
    (warning,) = [record.message for record in caplog.records if record.name == "compat.min_cut"]
    assert "no plan fits peak_memory" in warning
    assert plans()[-1].chunk_tokens


def test_one_log_line_per_graph(device, caplog):
    caplog.set_level(logging.INFO, "compat.min_cut")
    compat.apply("min_cut", min_sequence=16, recompute_attention=True)
    model, inputs = build(Shape(), device)
    compiled = Partitioned(model)
    compiled(*inputs)
    assert compiled.count("attention") == 2
    lines = [(r.levelname, r.message) for r in caplog.records if r.name == "compat.min_cut"]
    assert lines == [("INFO", f"compat: min_cut: {plans()[-1]}")]
    assert "sequence 16: recompute attention, saves" in lines[0][1]


def test_projection_needs_no_memory_and_leaves_torch_alone():
    import torch._functorch.partitioners as partitioners

    before, recorded = dict(vars(partitioners)), plans()
    huge = Config(
        layers=1, hidden=2**14, feed_forward=2**16, heads=128, kv_heads=128, vocabulary=2**20, sequence=2**20
    )
    with FakeTensorMode():
        model, inputs = Llama(huge), [torch.zeros(1, huge.sequence, dtype=torch.long) for _ in range(2)]
    plan = project(model, inputs, chunk_tokens=1024)
    assert (plan.sequence, plan.chunk_tokens) == (2**20, 1024)
    assert 2**38 < plan.predicted_peak < 2**40  # the logits alone would take 2**42
    assert (dict(vars(partitioners)), plans()) == (before, recorded)


def test_projection_refuses_what_it_cannot_plan():
    with pytest.raises(ValueError, match="FakeTensorMode"):
        project(torch.nn.Linear(2, 2, device="meta"), [torch.ones(2, device="meta")])
    with pytest.raises(ValueError, match="no backward"):
        project(torch.nn.Linear(2, 2).requires_grad_(False), [torch.ones(2)])


def test_a_fault_in_planning_leaves_the_graph_to_torch_and_warns(device, monkeypatch, caplog):
    compat.apply("min_cut", min_sequence=16)
    monkeypatch.setattr("compat._graph.ops.count_flops", lambda *modules: 1 / 0)
    model, inputs = build(Shape(layers=1), device)
    compiled = Partitioned(model)
    assert error_against_eager(compiled, model, inputs) <= 1e-5
    assert plans()[-1].strategy == "stock"
    assert "ZeroDivisionError" in caplog.text
