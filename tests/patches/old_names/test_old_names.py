"""`jit_functions`, `removed_names` and `moved_names`. Where torch still has a name, it is the reference."""

import importlib
import io
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._inductor.lowering  # on 2.6, Inductor's kernels cannot be imported before it

import compat
from compat._engine import registry
from compat._engine.declaration import Alias
from compat.patches.old_names import _old_functions as old_functions
from compat.patches.old_names import removed_names

NAMES = ["jit_functions", "removed_names", "moved_names"]
ALIASES = [(name, edit) for name in NAMES for edit in registry.lookup(name).edits if isinstance(edit, Alias)]


@pytest.fixture
def patched():
    for name in NAMES:
        compat.apply(name, strict=True)


def fetch(target):
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)


@pytest.mark.parametrize(("name", "alias"), ALIASES, ids=[alias.path for _, alias in ALIASES])
def test_an_alias_has_exactly_the_range_in_which_torch_lacks_it(name, alias):
    if not (compat.torch_matches(alias.range) and compat.torch_matches(registry.lookup(name).range)):
        assert fetch(alias.target) is not None
        return
    for _ in range(2):
        with pytest.raises((AttributeError, ModuleNotFoundError)):
            fetch(alias.target)
        with compat.applied(name, strict=True):
            assert fetch(alias.target) is fetch(alias.home)


def test_both_paths_of_a_move_import(patched):
    from torch._functorch._aot_autograd import graph_capture_wrappers as new
    from torch._functorch._aot_autograd.traced_function_transforms import create_joint
    from torch.distributed.tensor.experimental._attention import _AttentionOp
    from torch.distributed.tensor.experimental._context_parallel import _attention

    assert (create_joint, _AttentionOp) == (new.create_joint, _attention._AttentionOp)
    with mock.patch("torch._functorch._aot_autograd.traced_function_transforms.create_joint") as stand_in:
        assert new.create_joint is stand_in


def test_script_sees_its_callers_names(patched):
    def helper(x):
        return x + 1

    @torch.jit.script
    def forked(x: torch.Tensor) -> torch.Tensor:
        return torch.jit.wait(torch.jit.fork(helper, x))

    assert forked(torch.ones(1)).item() == 2


def test_a_traced_and_frozen_module_round_trips(patched):
    layer, file, x = torch.nn.Linear(2, 2).eval(), io.BytesIO(), torch.randn(2)
    torch.jit.save(torch.jit.freeze(torch.jit.trace(layer, x)), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(x), layer(x))


def test_jit_is_exported_as_it_was_and_undone():
    before = dict(vars(torch.jit)), list(torch.jit.__all__)
    with compat.applied("jit_functions"):
        starred = {}
        exec("from torch.jit import *", starred)
        assert starred["script"] is torch.jit._script.script
    assert (vars(torch.jit), torch.jit.__all__) == before


def test_what_is_really_gone_stays_gone(patched):
    assert hasattr(torch.onnx, "dynamo_export") == compat.torch_matches("<2.9")
    assert hasattr(torch.Tensor, "refine_names") == compat.torch_matches("<2.13")
    assert bool(importlib.util.find_spec("torch.ao.quantization.pt2e")) == compat.torch_matches("<2.11")


def values_and_gradient(function, matrix, *arguments):
    matrix = matrix.clone().requires_grad_()
    results = function(matrix, *arguments)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    return results, torch.autograd.grad(sum(result.abs().sin().sum() for result in results), matrix)


@pytest.mark.skipif(compat.torch_matches(">=2.14"), reason="torch's own are the reference")
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", ["cholesky", "qr"])
def test_our_factorizations_are_torchs_old_ones(name, dtype, flag):
    # Not symmetric, so that reading the wrong triangle shows.
    matrix = torch.randn(2, 3, 3, dtype=dtype) * (1 - torch.eye(3)) + 9 * torch.eye(3)
    ours = getattr(removed_names, f"_{name}")
    torch.testing.assert_close(
        values_and_gradient(lambda *arguments: ours(None, *arguments), matrix, flag),
        values_and_gradient(getattr(torch, name), matrix, flag),
    )


def test_factorizations_as_functions_and_methods(patched):
    tall = torch.randn(4, 2)
    square, out = tall.T @ tall, torch.empty(2, 2)
    assert (torch.qr(tall).Q.shape, tall.qr(some=False).Q.shape) == ((4, 2), (4, 4))
    torch.testing.assert_close(square.cholesky() @ torch.cholesky(square, upper=True, out=out), square)
    assert out[1, 0] == 0 != out[0, 1]
    assert pickle.loads(pickle.dumps(torch.Tensor.qr))(tall).R.shape == (2, 2)


def test_export_for_inference_is_functional(patched):
    layer, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True)), torch.randn(2)
    program = torch.export.export_for_inference(layer, (x,), strict=False)
    assert torch.ops.aten.relu.default in [node.target for node in program.graph.nodes]
    torch.testing.assert_close(program.module()(x), layer(x))


def test_definitely_true_and_false(patched):
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental import symbolic_shapes as shapes

    environment = shapes.ShapeEnv()
    known = environment.create_symintnode(environment.create_symbol(5, ConstantSource("n")), hint=5)
    unknown = environment.create_unbacked_symint()
    conditions = [True, False, known > 3, known > 7, unknown > 3]
    for module in (shapes, old_functions):
        assert list(map(module.definitely_true, conditions)) == [True, False, True, False, False]
        assert list(map(module.definitely_false, conditions)) == [False, True, False, True, False]
    assert [shapes.has_hint(size) for size in (1, known, unknown)] == [True, True, False]


def test_the_schedulers_old_methods(patched, capsys):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max")
    assert (scheduler.is_better(2.0, 1.0), scheduler.is_better(1.0, 2.0)) == (True, False)
    for is_verbose, epoch in [(False, 1), (True, None), (True, 3), (True, 0.5)]:
        scheduler.print_lr(is_verbose, 0, 0.1, epoch)
    assert capsys.readouterr().out.splitlines() == [
        "Adjusting learning rate of group 0 to 1.0000e-01.",
        "Epoch 00003: adjusting learning rate of group 0 to 1.0000e-01.",
        "Epoch 0.50: adjusting learning rate of group 0 to 1.0000e-01.",
    ]


def test_the_docs_list_each_restored_name():
    page = (Path(__file__).parents[3] / "docs/patches.md").read_text()
    words = set(re.findall(r"\w+", page))
    for patch in [*NAMES, "removed_arguments", "onnx_fallback", "varlen_is_causal"]:
        names = [
            re.split("[.:]", edit.target.removesuffix(".__init__"))[-1]
            for edit in registry.lookup(patch).edits
        ]
        assert {patch, *names} - words == set()
