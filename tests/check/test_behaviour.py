"""`check --written-for`."""

import codecs

import pytest

from compat._check import project

SOURCE = """import torch
torch.fmax(a, b)
torch.export.export(m, (x,))
torch.export.export(m, (x,), strict=True)
"""


def test_the_report(write):
    assert str(project.check([write("a.py", SOURCE)], written_for="2.6")).splitlines() == [
        "From 2.8: torch.export.export is not strict by default (1 call)",
        "a.py:3:1: torch.export.export changed in 2.8; the patch export_strict keeps it",
        "From 2.14: At a tie, clamp, fmax and fmin give their input half of the gradient, or none (1 call)",
        "a.py:2:1: torch.fmax changed in 2.14; the patch clamp_ties keeps it",
        "Checked 4 uses of torch in 1 file against 2.6-2.16: 0 findings, 0 mended by a patch.",
        "Passed over: 0 guarded, 0 unresolved, 0 silenced.",
        "Behaviour since 2.6: 2 findings. For changes that no patch keeps, see docs/behaviour-changes.md.",
        "Works as is on: 2.6-2.7",
        'Works with apply_all(written_for="2.6") on: 2.6-2.16',
    ]


def lines(report):
    return sorted(call.place.line for call in report.changes)


@pytest.mark.parametrize(
    ("written_for", "releases", "want"),
    [("2.8", "", [2]), ("2.14", "", []), ("2.6", "<2.14", [3]), (None, "", [])],
)
def test_only_changes_in_between(written_for, releases, want, write):
    assert lines(project.check([write("a.py", SOURCE)], releases, written_for)) == want


@pytest.mark.parametrize(
    ("source", "patches"),
    [
        ("self.gate.abs().clamp_(0)", ["clamp_ties"]),
        ("try:\n    torch.clip(x, 0)\nexcept Exception:\n    pass", ["clamp_ties"]),
        ("import numpy as np; np.fmax(a, b)", []),
        (
            "x.clip(0); torch.nn.TripletMarginLoss(); torch.nn.functional.cosine_embedding_loss(x)",
            ["clamp_ties"] * 3,
        ),
        ("from torch.nn.init import trunc_normal_; model.apply(trunc_normal_)", ["trunc_normal_draws"]),
        ("torch.onnx.export(m, x, f, dynamo=False, opset_version=None)", ["onnx_opset_17", "onnx_opset_18"]),
        ("torch.distributed.fsdp.fully_shard(m, reshard_after_forward=False)", []),
        ("torch.distributed.fsdp.fully_shard(m, **settings)", ["fsdp_root_reshard"]),
        ("class Mine(torch.distributed.pipelining.Schedule1F1B): ...", ["pipeline_gradient_sum"]),
        ("x.clamp(0)  # compat: ignore", []),
        ("from torch.nn.init import trunc_normal_ as init; init(x)", ["trunc_normal_draws"]),
        ("torch.onnx.export(m, x, f, opset_version=13)", ["onnx_exporter"]),
        ("torch.onnx.export(m, x, dynamo=True, opset_version=18)", ["onnx_optimize"]),
        ("from torch.distributed import fsdp; fsdp.fully_shard(m); fsdp.MixedPrecisionPolicy(a, b)", []),
        ("torch.distributed.fsdp.MixedPrecisionPolicy(a)", ["fsdp_reduce_dtype"]),
        ("torch.distributed.fsdp.fully_shard(m, reshard_after_forward=True)", ["fsdp_root_reshard"]),
        ("torch.distributed.pipelining.ScheduleGPipe(stage, 4)", ["pipeline_gradient_sum"]),
        ("torch._dynamo.config.verbose = True", []),
        ("import threading; torch._dynamo.config.verbose = True", ["config_in_threads"]),
    ],
)
def test_what_is_named(source, patches, write):
    report = project.check([write("a.py", f"import torch\n{source}\n")], written_for="2.6")
    assert [call.patch.name for call in report.changes] == patches


def test_a_method_is_found_on_its_own_line_in_a_file_without_torch(write):
    assert lines(
        project.check([write("a.py", "y = (\n    x.abs()\n    .clamp(0)\n)")], written_for="2.6")
    ) == [3]


def test_many_calls_are_cut_short(write):
    report = project.check([write("a.py", "x.clamp(0)\n" * 25)], written_for="2.6")
    assert "... and 5 more, which --all lists" in report.text()
    assert report.text(lists_all=True).count("a.py:") == len(report.as_dict()["changes"]) == 25


def test_the_project_may_set_it(write):
    write("pyproject.toml", codecs.BOM_UTF8 + b'[tool.torch-compat]\r\nwritten-for = "2.8"\r\n')
    write("src/pyproject.toml", '[project]\ndependencies = ["torch-compat-shim"]\n')
    assert lines(project.check([write("src/a.py", SOURCE)])) == [2]
    assert lines(project.check(["src"], written_for="2.6")) == [2, 3]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("written-for = 2.10", "as a string"), ('written = "2.6"', "no setting written;"), ("=", "line 2")],
)
def test_a_bad_setting_names_its_file(setting, cause, write):
    write("pyproject.toml", f"[tool.torch-compat]\n{setting}\n")
    with pytest.raises(ValueError, match=f"pyproject.toml: .*{cause}"):
        project.check([write("a.py", SOURCE)])


def test_no_verdict_if_a_file_cannot_be_read(write):
    report = project.check([write("a.py", SOURCE), write("b.py", "import torch\ndef (")])
    assert "works" not in str(report).lower()
    assert "Behaviour was not checked" in str(report)
    assert report.as_dict()["works_as_is"] == report.as_dict()["works_patched"] == []
