"""`python -m compat check`: its input, its output and its exit code."""

import codecs
import json
import shlex
import sys
from pathlib import Path

import pytest

from compat.__main__ import main

MENDED = "import torch\nx = 'é', torch.jit.script(f)\n"
GONE = "import torch\ntorch.onnx.dynamo_export(m)\n"


@pytest.fixture
def check(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["torch-compat", "check", *words])
        assert main() == code
        printed = capsys.readouterr()
        return printed.err if code == 2 else json.loads(printed.out) if "--json" in words else printed.out

    return call


def notebook(*sources):
    cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": GONE}, *cells]}).encode()


def test_the_report(write, check):
    passed_over = "if TYPE_CHECKING: torch.a\ntorch.b  # compat: ignore\ntorch.ops.mine.op\n"
    write("a.py", f"{MENDED}torch.optim.Muon(p)\n{passed_over}")
    assert check("a.py", code=1).splitlines() == [
        "a.py:2:10: torch.jit.script is missing on 2.16; the patch jit_functions mends it",
        "a.py:3:1: torch.optim.Muon is missing on 2.6-2.8; it needs torch 2.9",
        "Checked 3 uses of torch in 1 file against 2.6-2.16: 2 findings, 1 mended by a patch.",
        "Passed over: 1 guarded, 1 unresolved, 1 silenced.",
        "Behaviour was not checked: --written-for RELEASE finds calls that changed since.",
        "Works as is on: 2.9-2.15",
        "Works with apply_all() on: 2.9-2.16",
    ]


def test_json(write, check):
    assert check(write("a.py", MENDED), "--json", "--torch", ">=2.15") == {
        "releases": ["2.15", "2.16"],
        "works_as_is": ["2.15"],
        "works_patched": ["2.15", "2.16"],
        "files": 1,
        "written_for": None,
        "changes": [],
        "uses": {"checked": 2, "guarded": 0, "unresolved": 0, "silenced": 0},
        "findings": [
            {
                "path": "a.py",
                "cell": None,
                "line": 2,
                "column": 10,
                "name": "torch.jit.script",
                "problem": "is missing",
                "releases": ["2.16"],
                "remedy": "patch",
                "detail": "jit_functions",
            }
        ],
        "unreadable": {},
    }


@pytest.mark.parametrize(
    ("source", "flags", "code"),
    [
        (MENDED, [], 0),
        (MENDED, ["--strict"], 1),
        (MENDED, ["--strict", "--torch", "<2.16"], 0),
        (GONE, [], 1),
        (GONE, ["--torch", "2.8"], 0),
        (GONE, ["--torch", "==2.9"], 1),
        (GONE, ["--torch", "==2.9.*"], 1),
    ],
)
def test_the_exit_code(write, check, source, flags, code):
    check(write("a.py", source), *flags, code=code)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.py", "absent.py"], "there is no file or folder absent.py"),
        (["empty"], "there is no Python file or notebook in empty"),
        (["a.py", "--torch", "new"], "'new' is not a version range"),
        (["a.py", "--torch", "<2.6"], "no known release matches '<2.6'"),
        (["bad.py"], "cannot read bad.py: line 1"),
    ],
)
def test_bad_input_is_named(write, check, words, cause):
    write("a.py", GONE), write("empty/notes.txt", ""), write("bad.py", "def (")
    assert cause in check(*words, code=2)


def test_a_file_that_does_not_parse_is_named_and_the_rest_go_on(write, check):
    bad = {"a.py": b"print 'x'", "b.py": b"\xff\xfe\0", "c.ipynb": b"[]", "d.py": b"torch" + b"+1" * 5000}
    for name, content in bad.items():
        write(name, content)
    write("z.py", GONE)
    report = check(".", "--json", code=1)
    assert report["unreadable"].keys() == bad.keys()
    assert [finding["path"] for finding in report["findings"]] == ["z.py"]
    assert "a.py: not checked: line 1" in check(".", code=1)
    write("z.py", "import torch")
    assert "No verdict" in check(".", "--strict", code=1)


def test_nothing_is_run_and_environments_are_skipped(write, check):
    write("src/a.py", f"open('ran', 'w')\n{MENDED}")
    for mark in ["env/pyvenv.cfg", "conda/conda-meta/history", ".tox/log", "site-packages/log"]:
        write(mark, ""), write(f"{mark.partition('/')[0]}/lib/a.py", GONE)
    assert check(".", "src/a.py", "--json")["files"] == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        f"#\n{MENDED}".replace("\n", "\r\n").encode(),
        f"#\n{MENDED}".replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + f"#\n{MENDED}".encode(),
        f"# coding: latin-1\n{MENDED}".encode("latin-1"),
        f"\f\n{MENDED}".encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(write, check, content):
    assert check(write("a.py", content)).startswith("a.py:3:10: torch.jit.script is missing")


@pytest.mark.parametrize("start", [b"", codecs.BOM_UTF8])
def test_a_notebooks_cells_share_their_names(write, check, start):
    cells = [
        "%pip install x\nimport torch.jit as j",
        "%%bash\nls -l $HOME",
        "def (",
        "%%time\n!ls\nj.script(f)",
    ]
    lines = check(write("a.ipynb", start + notebook(*cells))).splitlines()
    assert lines[0].startswith("a.ipynb:3:1: cell 5: torch.jit.script is missing")
    assert lines[1].startswith("a.ipynb: not checked: cell 4: line 1")
    assert lines[2].startswith("Checked")


def test_the_commit_hook_runs_this_command(write, check):
    hook = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
    program, command, *flags = shlex.split(hook.partition("entry:")[2].splitlines()[0])
    assert (program, command) == ("torch-compat", "check")
    assert "dynamo_export" in check(*flags, write("a.py", GONE), code=1)
