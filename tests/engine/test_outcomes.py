import torch

import compat
from compat._engine.outcomes import mattered, unmended


def test_the_first_outcome_is_logged_once_and_shown(caplog):
    assert compat.status()["gloo_avg"].mattered == ""
    mattered("gloo_avg", "a sum became a mean")
    mattered("gloo_avg", "and again")
    assert caplog.messages == ["compat: gloo_avg mattered in this job: a sum became a mean"]
    report = compat.status()
    assert report["gloo_avg"].mattered == report.as_dict()["patches"]["gloo_avg"]["mattered"]
    assert "gloo_avg mattered in this job: a sum became a mean" in str(report)
    assert compat.status("2.8")["gloo_avg"].mattered == ""


def test_a_fault_that_is_not_mended_is_logged_once_even_after_an_outcome(caplog):
    mattered("gloo_avg", "a sum became a mean")
    for _ in range(2):
        unmended("gloo_avg", "do this")
    assert caplog.messages[1:] == ["compat: gloo_avg cannot mend this: do this"]
    assert compat.status()["gloo_avg"].mattered == "not mended: do this"


def test_an_outcome_outlives_its_patch_but_not_revert_all():
    with compat.applied("optim_state_dict_step"):
        mattered("optim_state_dict_step", "a step was taken back")
    assert compat.status()["optim_state_dict_step"].mattered
    compat.revert_all()
    assert not compat.status()["optim_state_dict_step"].mattered


def test_traced_code_does_not_break_its_graph():
    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        mattered("gloo_avg", "traced")
        return 2 * x

    assert double(torch.ones(1)).item() == 2
