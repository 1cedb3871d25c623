import json
import re
import sys
from pathlib import Path

import pytest
from support.processes import python, script
from support.toy import write

import compat
from compat.__main__ import main
from compat._engine import probes, registry, versions
from compat._engine.outcomes import mattered


@pytest.fixture
def cli(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["torch-compat", *words])
        assert main() == code
        return capsys.readouterr()

    return call


def test_applying_is_lazy_and_silent(tmp_path):
    done = script(
        """
        import sys, torch
        from torch._subclasses import FakeTensorMode
        before, from_tensor = set(sys.modules), FakeTensorMode.from_tensor
        import compat
        assert FakeTensorMode.from_tensor is from_tensor
        assert compat.apply_all()["min_cut"].state == "pending"
        loaded = [name for name in set(sys.modules) - before if name.startswith("torch.")]
        assert set(loaded) <= {"torch.compiler.config", "torch.utils._config_module"}, loaded
        import torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.checkpoint.state_dict
        import torch._higher_order_ops.wrap, torch._inductor.fx_passes.fuse_attention
        import torch.distributed.pipelining, torch.distributed.tensor.parallel, torch.onnx
        if compat.torch_matches(">=2.10"):
            import torch.nn.attention.varlen
        states = {str(entry.state) for entry in compat.status().values()}
        assert states <= {"applied", "skipped"}, compat.status()
        """,
        tmp_path,
        PYTHONWARNINGS="ignore",
        TORCH_LOGS="-all",
    )
    assert (done.stdout, done.stderr) == ("", "")


def test_status_is_the_default(cli):
    assert cli().out == cli("status").out == f"{compat.status()}\n"


@pytest.mark.parametrize("release", versions.TESTED_RELEASES)
def test_status_fits_a_screen_and_names_what_concerns_the_release(cli, release):
    brief, full = cli("status", "--torch", release).out, cli("status", "--all", "--torch", release).out
    assert len(brief.splitlines()) <= 24 and max(map(len, brief.splitlines())) <= 80
    for name, patch in registry.patches.items():
        assert (name in re.findall(r"\w+", brief)) == registry.is_in_range(patch, release)
        assert f"\n{name} " in full


def test_status_leads_with_outcomes_and_failures(monkeypatch):
    edits = (compat.Wrap("json:missing", print),)
    patch = compat.Patch(name="own", summary="", range=">=2.6", edits=edits, probe=compat.Probe(int, 0))
    monkeypatch.setitem(registry.patches, "own", patch)
    compat.apply("own")
    compat.apply("min_cut")
    mattered("min_cut", "something")
    lines = str(compat.status()).splitlines()
    assert lines[1] == "min_cut mattered in this job: something"
    assert any(line.startswith("own failed: json:missing") for line in lines[2:8])
    compat.revert("own")


def test_the_doctors_summary_fits_a_screen_and_leads_with_what_is_broken(cli, monkeypatch):
    right, wrong = probes.Outcome("right", "got 1"), probes.Outcome("wrong", "got 0, not 1")

    def examine(patches):
        for patch in patches:
            patched = wrong if patch.name == "min_cut" else right
            yield probes.Finding(patch, wrong, patched if patch.edits else None)

    monkeypatch.setattr(probes, "examine", examine)
    lines = cli("doctor", code=1).out.splitlines()
    assert lines[2].startswith("min_cut: BROKEN") and lines[-1] == "Does not hold: min_cut"
    assert len(lines) <= 24 + 3 and max(map(len, lines)) <= 80  # the broken patch takes three
    assert cli("doctor", "--verbose", code=1).out.count("stock:   got 0, not 1") > 10


def test_status_for_another_release(cli):
    old, new = (json.loads(cli("status", "--json", "--torch", version).out) for version in ("2.8", "9.0"))
    assert (old["tested"], old["patches"]["gloo_avg"]["state"]) == (True, "available")
    assert (new["tested"], new["patches"]["gloo_avg"]["state"]) == (False, "skipped")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status", "--torch", "latest"], "'latest' is not a torch version"),
        (["doctor", "typo"], "there is no patch 'typo'; the patches: "),
        (["run"], "run needs a script"),
        (["run", "missing.py"], "there is no script missing.py"),
        (["run", "--set", "chunk_tokens=1", __file__], "PATCH.OPTION=VALUE"),
        (["run", "--set", "min_cut.chunk_tokens=many", __file__], "chunk_tokens must be"),
    ],
)
def test_bad_input(cli, words, message):
    assert message in cli(*words, code=2).err
    assert all(entry.state in ("available", "skipped") for entry in compat.status().values())


def test_a_shadowing_file_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli().err == ""
    monkeypatch.chdir(write(tmp_path / "repo/compat.py", "").parent)
    assert f"{tmp_path / 'repo/compat.py'} shadows torch-compat-shim" in cli().err


OWN_PATCHES = """
    import os, compat

    def answer(): return 41
    def mend(original): return 42
    def botch(original): return 43
    def keep(original): return original()
    def ask(): return answer()
    def crash(): os._exit(3)

    def add(name, wrapper, probe):
        edits = (compat.Wrap("own:answer", wrapper),)
        compat.register(compat.Patch(name=name, summary="", range=">=2.6", edits=edits, probe=probe))

    add("good", mend, compat.Probe(ask, 42))
    add("bad", botch, compat.Probe(ask, 42))
    add("crashes", mend, compat.Probe(crash, 42))
    add("idle", keep, compat.Probe(ask, 41))
"""


def test_doctor_judges_downstream_patches_and_fails_on_a_broken_one(tmp_path):
    write(tmp_path / "own.py", OWN_PATCHES)
    names = ["good", "bad", "crashes", "idle"]
    done = python("-m", "compat", "doctor", "--import", "own", "--json", *names, cwd=tmp_path, code=1)
    result = json.loads(done.stdout)
    assert [result["patches"][name]["verdict"] for name in names] == ["holds", "broken", "broken", "needless"]
    assert {"ok", "torch", "compat", "python", "platform"} <= set(result)
    assert set(result["patches"]["good"]) == {"verdict", "stock", "patched", "workaround"}
    assert set(result["patches"]["good"]["stock"]) == {"result", "detail", "traceback"}
    assert "[1/4] good: holds" in done.stderr
    assert "stock:   got 41, not 42\n    patched: got 42" in done.stderr


JOB = """
    import atexit, json, multiprocessing, os, pickle, sys
    import compat
    import sibling

    at_import = compat.status()["min_cut"]

    def shout(original): return "patched"
    edits, probe = (compat.Wrap("sibling:name", shout),), compat.Probe(int, 0)
    compat.register(compat.Patch(name="own", summary="", range=">=2.6", edits=edits, probe=probe))

    def describe():
        reverted = compat.status()["fake_tensor"].state
        return [__name__, sys.argv[1:], at_import.options["peak_memory"], reverted, sibling.name()]

    if __name__ == "__main__":
        assert os.path.isabs(__file__)
        atexit.register(lambda: pickle.dumps(describe) and print("saved", file=sys.stderr))
        compat.apply("own")
        compat.revert("fake_tensor")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(json.dumps([describe(), pool.apply(describe)]))
        sys.exit(7)
"""


@pytest.mark.parametrize(("program", "folder"), [(["src/job.py"], "."), (["-m", "job"], "src")])
def test_run_keeps_argv_main_and_exit_code_and_reaches_spawned_workers(tmp_path, program, folder):
    write(tmp_path / "src/job.py", JOB)
    write(tmp_path / "src/sibling.py", "def name(): return 1")
    arguments = ["--set", "--s", "-m", "--help"]
    command = ["-m", "compat", "run", "--set", "min_cut.peak_memory=1KiB", *program, *arguments]
    done = python(*command, cwd=tmp_path / folder, code=7)
    assert "saved" in done.stderr.splitlines()
    assert json.loads(done.stdout) == [
        ["__main__", arguments, 1024, "available", "patched"],
        ["__mp_main__", arguments, 1024, "available", "patched"],
    ]


RANK_JOB = """
    import os, pathlib, sys, compat
    pathlib.Path("rank" + os.environ["RANK"]).write_text(f"{compat.status()['min_cut'].state} {sys.argv[1:]}")
"""


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
def test_a_launchers_rank_flag_reaches_the_script(tmp_path, flag):
    write(tmp_path / "job.py", "import sys; open('argv', 'w').write(str(sys.argv[1:]))")
    python("-m", "compat", flag, "run", "job.py", "a", cwd=tmp_path)
    assert (tmp_path / "argv").read_text() == str([flag, "a"])


@pytest.mark.integration
@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_run_under_a_launcher(tmp_path, launcher):
    write(tmp_path / "job.py", RANK_JOB)
    if launcher == "torchrun":
        words, ranks = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"], 2
    else:
        pytest.importorskip("deepspeed")
        words, ranks = ["--master_addr=127.0.0.1", "--num_gpus=1"], 1
    python(
        Path(sys.executable).with_name(launcher),
        *words,
        "--module",
        "compat",
        "run",
        "job.py",
        "a",
        cwd=tmp_path,
    )
    for rank in range(ranks):
        expected = ["--local_rank=0"] * (launcher == "deepspeed") + ["a"]
        assert (tmp_path / f"rank{rank}").read_text() == f"pending {expected}"
