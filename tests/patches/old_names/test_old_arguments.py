"""`removed_arguments`, `onnx_fallback` and `varlen_is_causal`. On a release that has an argument, the same
tests show what it meant."""

import importlib
import inspect
import io
import pickle

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import Sampler

import compat
from compat.patches.old_names import _old_arguments as old_arguments

REQUIRED = {
    "ConstantLR": [],
    "CosineAnnealingLR": [3],
    "CosineAnnealingWarmRestarts": [2],
    "CyclicLR": [0.1, 1.0],
    "ExponentialLR": [0.5],
    "LambdaLR": [lambda epoch: 0.5**epoch],
    "LinearLR": [],
    "MultiStepLR": [[1, 2]],
    "MultiplicativeLR": [lambda epoch: 0.5],
    "OneCycleLR": [1.0, 9],
    "PolynomialLR": [],
    "ReduceLROnPlateau": ["min", 0.5, 0],
    "SequentialLR": None,
    "StepLR": [1],
}


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    monkeypatch.setattr(old_arguments, "_announced", set())
    compat.apply("removed_arguments", strict=True)


def optimizer():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0, momentum=0.9)


def all_arguments(name):
    """Each positional argument before `verbose`."""
    sgd = optimizer()
    given = REQUIRED[name]
    if name == "SequentialLR":
        given = [[lr_scheduler.ConstantLR(sgd), lr_scheduler.StepLR(sgd, 1)], [2]]
    bound = inspect.signature(getattr(lr_scheduler, name)).bind(sgd, *given)
    bound.apply_defaults()
    return [value for parameter, value in bound.arguments.items() if parameter != "verbose"]


def rates(scheduler):
    found = []
    for _ in range(4):
        scheduler.optimizer.step()
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        found += scheduler.get_last_lr()
    return found


@pytest.mark.parametrize("name", REQUIRED)
def test_verbose_by_keyword_and_by_position_changes_no_rate(name):
    kind = getattr(lr_scheduler, name)
    by_keyword, by_position = kind(*all_arguments(name), verbose=True), kind(*all_arguments(name), True)
    for wrong in [
        lambda: kind(*all_arguments(name), verbos=True),
        lambda: kind(*all_arguments(name), True, True),
        lambda: kind(*all_arguments(name), True, verbose=True),
    ]:
        with pytest.raises(TypeError):
            wrong()
    compat.revert_all()
    assert rates(by_keyword) == rates(by_position) == rates(kind(*all_arguments(name)))


@pytest.mark.parametrize("base", [lr_scheduler.LRScheduler, lr_scheduler._LRScheduler])
@pytest.mark.parametrize(("given", "kept"), [([], False), (["deprecated"], False), ([True], True)])
def test_a_subclass_passes_verbose_on_and_reads_it(base, given, kept):
    class Halving(base):
        def __init__(self, optimizer):
            super().__init__(optimizer, -1, *given)

        def get_lr(self):
            assert self.verbose is kept
            return [0.5**self.last_epoch]

    assert rates(Halving(optimizer())) == [0.5, 0.25, 0.125, 0.0625]


@pytest.mark.skipif(compat.torch_matches("<2.7"), reason="torch has the argument")
def test_it_warns_once_and_only_if_the_argument_is_passed(caplog):
    lr_scheduler.StepLR(optimizer(), 1)
    assert not caplog.messages
    lr_scheduler.StepLR(optimizer(), 1, verbose=False)
    lr_scheduler.ConstantLR(optimizer(), verbose=True)
    (message,) = caplog.messages
    assert "verbose of the learning-rate schedulers is gone from torch" in message


def test_state_dicts_and_pickles_pass_between_patched_and_stock():
    old = lr_scheduler.StepLR(optimizer(), 1, 0.5, verbose=True)
    rates(old)
    saved, plain_state = pickle.dumps(old), lr_scheduler.StepLR(optimizer(), 1).state_dict()
    compat.revert_all()
    stock = lr_scheduler.StepLR(optimizer(), 1)
    assert stock.state_dict() == plain_state
    stock.load_state_dict(old.state_dict())
    assert (stock.last_epoch, stock.gamma) == (4, 0.5)
    assert b"compat" not in saved
    assert rates(pickle.loads(saved)) == rates(old)
    saved = pickle.dumps(stock)
    compat.apply("removed_arguments")
    assert pickle.loads(saved).state_dict() == stock.state_dict()


def test_revert_puts_back_torchs_own():
    compat.revert_all()
    classes = [Sampler, lr_scheduler.LRScheduler, lr_scheduler.StepLR, torch.profiler.profile]
    before = [dict(vars(kind)) for kind in classes]
    with compat.applied("removed_arguments"):
        pass
    assert [dict(vars(kind)) for kind in classes] == before


def test_an_argument_that_torch_has_is_left_to_torch():
    wrapper = old_arguments.OldArgument("verbose", "a test", position=1)
    assert wrapper(lambda first, second: second, 1, 2) == 2
    assert wrapper(lambda first, *, verbose: verbose, 1, verbose=3) == 3


def test_sampler_takes_a_data_source_and_nothing_else():
    class Bare(Sampler[int]):
        pass

    assert [type(made) for made in (Bare(), Bare("abc"), Bare(None), Bare(data_source="abc"))] == [Bare] * 4
    for wrong in [lambda: Bare(data="abc"), lambda: Bare("abc", 1)]:
        with pytest.raises(TypeError):
            wrong()


@pytest.mark.skipif(compat.torch_matches("<2.10"), reason="Sampler's own constructor ends the chain")
def test_a_samplers_other_bases_get_their_arguments_as_on_stock_torch():
    class Sized:
        def __init__(self, size=0):
            self.size = size

    class Mixed(Sampler, Sized):
        pass

    class Pair(Sampler, tuple):
        pass

    class Point(Sampler):
        def __new__(cls, x, y):
            return super().__new__(cls)

    assert (Mixed().size, Mixed(3).size, Mixed(size=4).size) == (0, 3, 4)
    assert (len(Pair([1, 2])), type(Point(1, 2))) == (2, Point)


def test_use_cuda_of_the_autograd_profiler_chooses_the_device(monkeypatch):
    profile = torch.autograd.profiler.profile
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # or it drops the device again
    assert (profile(use_cuda=True).use_device, profile(use_cuda=False).use_device) == ("cuda", None)


@pytest.mark.parametrize("use_cuda", [None, False, True])
def test_use_cuda_of_the_other_profiler_changes_no_activity(use_cuda):
    for options in [{}, {"activities": [torch.profiler.ProfilerActivity.CPU]}]:
        with_it = torch.profiler.profile(use_cuda=use_cuda, **options)
        assert with_it.activities == torch.profiler.profile(**options).activities


def test_process_exception_takes_pid():
    error = torch.multiprocessing.spawn.__globals__["ProcessException"]("lost", 1, pid=7)
    assert error.__reduce__()[1] == ("lost", 1, 7)


class Unexportable(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
def test_fallback_changes_no_export_that_succeeds(dynamo, fallback, tmp_path):
    pytest.importorskip("onnxscript")
    import onnx

    compat.apply("onnx_fallback", strict=True)
    torch.onnx.export(
        torch.nn.ReLU(), (torch.ones(1),), tmp_path / "m.onnx", dynamo=dynamo, fallback=fallback
    )
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Relu"]


@pytest.mark.skipif(compat.torch_matches("<2.11"), reason="torch falls back")
def test_an_export_that_would_have_fallen_back_raises_and_says_so():
    pytest.importorskip("onnxscript")
    compat.apply("onnx_fallback", strict=True)
    with pytest.raises(torch.onnx.OnnxExporterError, match="dynamo=False"):
        torch.onnx.export(Unexportable(), (torch.ones(1),), io.BytesIO(), fallback=True)


@pytest.mark.skipif(compat.torch_matches("<2.10"), reason="there is no varlen_attn")
@pytest.mark.parametrize(
    ("args", "kwargs", "is_causal"), [((), {}, False), ((True,), {}, True), ((), {"is_causal": True}, True)]
)
def test_varlen_attention_compiles_to_one_graph(args, kwargs, is_causal):
    compat.apply("varlen_is_causal", strict=True)
    varlen = importlib.import_module("torch.nn.attention.varlen")
    tokens = torch.ones(4, 1, 8, device="meta", dtype=torch.float16)
    bounds, told = torch.ones(2, device="meta", dtype=torch.int32), []

    def backend(graph, inputs):
        told.extend(node.args[7] for node in graph.graph.nodes if "_varlen_attn" in str(node.target))
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def attend(tokens, bounds):
        return varlen.varlen_attn(tokens, tokens, tokens, bounds, bounds, 4, 4, *args, **kwargs)

    assert attend(tokens, bounds).shape == tokens.shape
    assert told == [is_causal]
