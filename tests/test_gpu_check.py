"""The one command for a GPU host keeps to its limit, and reports what happened."""

import fcntl

import gpu_check
import pytest
from gpu_check import Stage, run_stages
from support.processes import python
from support.toy import write


def stage(name, code, **options):
    return Stage(name, ["-c", code], **options)


def test_a_failure_is_reported_and_the_next_stage_still_runs(tmp_path):
    report = tmp_path / "new/report.txt"
    reads_the_report = f"print('saw it:', 'the cause' in open({str(report)!r}).read())"
    stages = [stage("first", "raise SystemExit('the cause')"), stage("second", reads_the_report)]
    assert not run_stages(stages, 600, report)
    assert "saw it: True" in report.read_text()
    assert report.read_text().endswith("first: failed with exit code 1\nsecond: passed\n")
    assert run_stages([stage("only", "")], 600, report)


def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 2)
    report, lock = tmp_path / "report.txt", tmp_path / "lock"
    hangs = (
        "import fcntl, os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
        f"fcntl.flock(held := open({str(lock)!r}, 'w'), fcntl.LOCK_EX); "
        "os.fork(); print('started'); time.sleep(300); print('outlived its limit')"
    )
    assert not run_stages([stage("hangs", hangs, largest_share=0.01), stage("next", "")], 500, report)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # free only once the child has gone too
    assert "started" in report.read_text()
    assert "outlived" not in report.read_text()
    assert report.read_text().endswith("hangs: stopped: out of time\nnext: passed\n")


def test_a_failures_cause_is_out_before_pytest_is_killed(tmp_path):
    write(tmp_path / "test_it.py", "import os\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): os._exit(9)")
    support = str(gpu_check.CHECKOUT / "tests")
    done = python("-um", "pytest", "-p", "support.failures_at_once", cwd=tmp_path, code=9, PYTHONPATH=support)
    assert "assert (6 * 7) == 41" in done.stdout


@pytest.mark.integration
def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    pytest.importorskip("transformers")
    python(gpu_check.__file__, "--report", "report.txt", cwd=tmp_path, code=1, CUDA_VISIBLE_DEVICES="")
    report = (tmp_path / "report.txt").read_text()
    assert "torch finds no CUDA device" in report
    assert report.endswith("one-line: not run\nbenchmark: not run\ntests: not run\n")


@pytest.mark.integration
@pytest.mark.slow
def test_the_one_lines_stage_runs_on_a_small_model():
    pytest.importorskip("transformers", minversion="5.17")
    done = python(
        "-m", "benchmarks.one_line", "--width=256", "--layers=1", "--tokens=1024", cwd=gpu_check.CHECKOUT
    )
    assert done.stdout.count("| compat |") == 2
