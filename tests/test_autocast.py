import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.ranks import run_ranks
from torch import nn

from compat import autocast
from compat.autocast import AutocastPolicy, autocast_if_enabled, has_comm_dtype, init_autocast_params

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Engine:
    """All that the functions may ask of an engine."""

    def __init__(self, module, dtype=BF16, enabled=True, quantized=False):
        self.module = module
        self.torch_autocast_dtype = lambda: dtype
        self.torch_autocast_enabled = lambda: enabled
        self.zero_quantized_weights = lambda: quantized


class Projection(nn.Linear):
    pass


@pytest.fixture
def model():
    convolutions = {f"conv{rank}": getattr(nn, f"Conv{rank}d")(1, 1, 1, bias=False) for rank in (1, 2, 3)}
    others = {"embed": nn.Embedding(4, 4), "norm": nn.LayerNorm(4, bias=False)}
    return nn.ModuleDict(
        {"linear": nn.Linear(4, 4), "sub": Projection(4, 4, bias=False)} | convolutions | others
    )


def marks(module):
    return {name: param.comm_dtype for name, param in module.named_parameters() if has_comm_dtype(param)}


def test_linear_its_subclasses_and_convolutions_are_marked(model):
    init_autocast_params(Engine(model), BF16, None)
    names = ["linear.weight", "linear.bias", "sub.weight", "conv1.weight", "conv2.weight", "conv3.weight"]
    assert marks(model) == dict.fromkeys(names, BF16)
    assert autocast.get_comm_dtype(model.linear.weight) == BF16
    assert autocast.get_comm_dtype(model.norm.double().weight) == torch.float64
    assert autocast.get_all_comm_dtypes(model.parameters()) == {BF16, FP32, torch.float64}


@pytest.mark.parametrize(
    "entry", [nn.LayerNorm, "torch.nn.LayerNorm", "torch.nn.modules.normalization.LayerNorm"]
)
def test_classes_and_names_replace_the_default(model, entry):
    AutocastPolicy(FP16, [entry]).mark(model)
    assert marks(model) == {"norm.weight": FP16}


def test_the_default_names_are_the_default_classes():
    names = autocast.get_default_autocast_lower_precision_modules()
    assert names[0] == "torch.nn.modules.linear.Linear"
    assert AutocastPolicy(BF16, names) == AutocastPolicy(BF16)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=1, max_size=6))
def test_a_shared_weight_is_lowered_only_if_every_owner_is_safe(owners):
    weights = [nn.Parameter(torch.zeros(2, 2)) for _ in range(4)]
    modules = nn.ModuleList(nn.Linear(2, 2) if safe else nn.Embedding(2, 2) for safe, _ in owners)
    for module, (_, index) in zip(modules, owners, strict=True):
        module.weight = weights[index]
    AutocastPolicy(BF16).mark(modules)
    for _, index in owners:
        assert has_comm_dtype(weights[index]) == ((False, index) not in owners)


def test_integer_weights_are_not_lowered():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(torch.zeros(2, 2, dtype=torch.int8), requires_grad=False)
    AutocastPolicy(BF16).mark(layer)
    assert marks(layer) == {"bias": BF16}


def test_initialising_again_replaces_the_marks(model):
    engine = Engine(model)
    init_autocast_params(engine, BF16, None)
    init_autocast_params(engine, FP16, [nn.Embedding])
    assert marks(model) == {"embed.weight": FP16}
    assert autocast.get_autocast_dtype(engine) == FP16
    init_autocast_params(engine, FP16, [])
    assert marks(model) == {}


@pytest.mark.parametrize(
    ("dtype", "safe_modules", "quantized", "message"),
    [
        (FP16, None, True, "zero_quantized_weights"),
        (FP32, None, False, "torch.float32"),
        ("bf16", None, False, "'bf16'"),
        (FP16, [nn.Embedding, "torch.nn.functional.linear"], False, "functional.linear' is not a subclass"),
        (FP16, ["torch.nn"], False, "not a subclass"),
        (FP16, [int], False, "not a subclass"),
        (FP16, ["torch.nn.Missing"], False, "cannot import.*Missing"),
        (FP16, ["Linear"], False, "cannot import"),
        (FP16, [""], False, "cannot import"),
        (FP16, "torch.nn.Linear", False, "must be a list"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(model, dtype, safe_modules, quantized, message):
    AutocastPolicy(BF16).mark(model)
    before, engine = marks(model), Engine(model, quantized=quantized)
    with pytest.raises((ValueError, TypeError), match=message):
        init_autocast_params(engine, dtype, safe_modules)
    assert marks(model) == before
    assert not autocast.is_autocast_initialized(engine)


def test_engines_do_not_share_state():
    first, second, third = (Engine(nn.Linear(2, 2)) for _ in range(3))
    init_autocast_params(first, BF16, None)
    init_autocast_params(second, FP16, None)
    assert [autocast.get_autocast_dtype(engine) for engine in (first, second, third)] == [BF16, FP16, None]
    assert [autocast.is_autocast_initialized(engine) for engine in (first, second, third)] == [
        True,
        True,
        False,
    ]


def test_marks_stay_out_of_checkpoints(model):
    AutocastPolicy(BF16).mark(model)
    assert not any(map(has_comm_dtype, model.state_dict().values()))


@given(st.permutations([FP32, BF16, FP16]))
def test_dtypes_sort_to_one_order(dtypes):
    assert autocast.sort_dtypes(dtypes) == [BF16, FP16, FP32]


@pytest.mark.parametrize("outer", [None, BF16, FP16])
@pytest.mark.parametrize("inner", [None, BF16, FP16])
def test_the_engines_setting_wins(device, outer, inner, caplog):
    layer, x = nn.Linear(4, 4).to(device), torch.randn(2, 4, device=device)
    engine = Engine(layer, inner, enabled=inner is not None)
    with torch.autocast(device.type, inner, enabled=inner is not None):
        expected = layer(x)
    with torch.autocast(device.type, outer, enabled=outer is not None):
        before = layer(x)  # leaves a cast of the weight in torch's cache
        for _ in range(2):
            with autocast_if_enabled(engine):
                output = layer(x)
        after = layer(x)
    assert output.dtype == (inner or FP32)
    torch.testing.assert_close(output, expected, atol=0, rtol=0)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (output, expected)))
    assert len(caplog.records) == (outer is not None)


def test_an_engine_may_leave_the_dtype_to_torch():
    engine = Engine(nn.Linear(2, 2), dtype=None)
    with autocast_if_enabled(engine):
        assert engine.module(torch.ones(2)).dtype == BF16


def test_an_exception_restores_the_outer_autocast():
    with torch.autocast("cpu", BF16):
        with pytest.raises(ZeroDivisionError), autocast_if_enabled(Engine(nn.Linear(2, 2), FP16)):
            raise ZeroDivisionError
        assert torch.is_autocast_enabled("cpu")
        assert torch.get_autocast_dtype("cpu") == BF16


def test_a_policy_needs_no_engine():
    layer = nn.Linear(2, 2)
    with torch.autocast("cpu", BF16):
        layer(torch.ones(2))
        with AutocastPolicy(FP16).autocast(layer):
            assert layer(torch.ones(2)).dtype == FP16


def count_messages():
    messages = []
    logging.getLogger("compat.autocast").addFilter(messages.append)
    for engine in (Engine(nn.Linear(2, 2)), Engine(nn.Linear(2, 2), enabled=False)):
        for _ in range(3):
            with torch.autocast("cpu"), autocast_if_enabled(engine):
                pass
    return len(messages)


def test_each_engine_reports_once_on_rank_zero():
    assert run_ranks(count_messages) == [2, 0]
