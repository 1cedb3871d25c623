"""A process that was forked after CUDA was touched cannot use it, nor compile."""

import pytest
import torch
from support import ranks
from support.doctor import verdicts
from support.ranks import rank_device, run_ranks
from support.toy import write

OWN_PATCH = """
    import compat, torch

    torch.cuda.init()

    def size(): return 41
    def mend(original): return original() + 1
    def compile_on_the_gpu():
        return torch.compile(torch.neg, backend="eager")(torch.empty(size(), device="cuda")).numel()

    edits = (compat.Wrap("own:size", mend),)
    probe = compat.Probe(compile_on_the_gpu, 42)
    compat.register(compat.Patch(name="own", summary="", range=">=2.6", edits=edits, probe=probe))
"""


def test_doctor_judges_probes_that_compile_or_use_the_gpu(tmp_path):
    write(tmp_path / "own.py", OWN_PATCH)
    assert verdicts("--import", "own", "own", cwd=tmp_path) == {"own": "holds"}


def compile_on_the_ranks_device():
    return torch.compile(torch.neg, backend="eager")(torch.empty(4, device=rank_device())).device.type


def test_a_rank_can_use_its_gpu():
    assert run_ranks(compile_on_the_ranks_device, world=1) == ["cuda"]


def test_too_few_gpus_are_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(ranks, "skip_instead_of_gloo", True)
    with pytest.raises(pytest.skip.Exception, match="2 ranks need 2 GPUs, and there are 1"):
        run_ranks(torch.cuda.is_available)
    monkeypatch.setattr(ranks, "skip_instead_of_gloo", False)
    with pytest.warns(UserWarning, match="running on the CPU, with gloo"):
        assert run_ranks(torch.cuda.is_available) == [False, False]
