"""`written_for`, and the changes that it keeps. Older releases hold stock torch to the same values."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from support.processes import python
from torch import nn
from torch.export import export

import compat
from compat._engine import registry

CHANGES = {name: patch for name, patch in registry.patches.items() if patch.change}
IN_RANGE = {name for name, patch in CHANGES.items() if compat.torch_matches(patch.range)}


def kept():
    return {name for name in CHANGES if compat.status()[name].state in ("applied", "pending")}


def test_only_later_changes_are_selected():
    assert all(patch.range == f">={patch.change.release}" for patch in CHANGES.values())
    compat.apply_all()
    compat.apply_all(written_for=str(torch.__version__))
    assert kept() == set()
    assert "no safe patch" not in str(compat.status())
    compat.revert_all()
    compat.apply_all(written_for="2.12.1")
    assert kept() == IN_RANGE & {"clamp_ties", "fsdp_reduce_dtype"}


def test_a_later_call_adds_and_a_plain_one_changes_nothing():
    compat.apply_all()
    report = compat.apply_all(written_for="2.6", skip=["export_strict"], strict=True)
    compat.apply_all()
    assert kept() == IN_RANGE - {"export_strict"}
    assert report.as_dict()["written_for"] == "2.6"
    assert report["clamp_ties"].changed_in == "2.14"
    assert ("old behaviour that is kept" in str(report)) == bool(kept())


def test_a_release_that_may_be_a_typo_is_named(caplog):
    compat.apply_all(written_for="2.60")
    assert "2.60, which is after every tested release" in caplog.text


@pytest.mark.parametrize(
    ("release", "cause"),
    [
        ("2.7", "an earlier call gave 2.13"),
        (2.10, "as a string"),
        ("2.5", "oldest supported"),
        ("old", "not a torch"),
    ],
)
def test_a_bad_release_raises_and_changes_nothing(release, cause):
    before = compat.apply_all(written_for="2.13").as_dict()
    with pytest.raises(ValueError, match=cause):
        compat.apply_all(written_for=release)
    assert compat.status().as_dict() == before


JOB = """
import torch
torch.manual_seed(0)
weight = torch.nn.init.trunc_normal_(torch.empty(8, 8), std=0.5).requires_grad_()
gate, x = torch.zeros(8, requires_grad=True), torch.randn(16, 8)
optimizer = torch.optim.AdamW([weight, gate], lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
for _ in range(4):
    rounded = weight + (weight.round() - weight).detach()
    loss = (x @ rounded.clamp(-1, 1) * gate.clamp(0, 1) - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    print(loss.item())
"""
LOSSES_ON_2_6 = [0.8501133, 0.8430998, 0.8395388, 0.8337520]


def test_a_seeded_job_has_the_losses_of_2_6(tmp_path, capsys):
    (tmp_path / "job.py").write_text(JOB)
    printed = python("-m", "compat", "run", "--written-for", "2.6", "job.py", cwd=tmp_path).stdout
    assert list(map(float, printed.split())) == pytest.approx(LOSSES_ON_2_6, rel=1e-5)
    compat.apply_all()
    exec(JOB, {})
    is_same = list(map(float, capsys.readouterr().out.split())) == pytest.approx(LOSSES_ON_2_6, rel=1e-5)
    assert is_same == compat.torch_matches("<2.12")


@pytest.mark.skipif(compat.torch_matches("<2.12"), reason="this torch has the faults")
def test_trunc_normal_gets_none_of_its_faults_back():
    def draws():
        torch.manual_seed(0)
        half, tail = torch.empty(64, dtype=torch.bfloat16), torch.empty(64)
        return nn.init.trunc_normal_(half), nn.init.trunc_normal_(tail, a=6, b=7)

    want = draws()
    compat.apply_all(written_for="2.6")
    torch.testing.assert_close(draws(), want, rtol=0, atol=0)
    torch.manual_seed(12)
    assert torch.empty(2**19).uniform_(-1, 1).min() == -1, "this seed draws the very end"
    torch.manual_seed(12)
    assert nn.init.trunc_normal_(torch.empty(2**19), std=0.02).min() > -0.12


class TellsDynamo(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_dynamo_compiling()


def is_strict(export, **options):
    return bool(export(TellsDynamo(), (torch.zeros(1),), **options).module()(torch.zeros(1)))


def test_an_old_default_is_for_the_job_and_not_for_torch():
    today, signature = is_strict(export), str(inspect.signature(export))
    compat.apply_all(written_for="2.6")
    assert is_strict(export)
    assert not is_strict(export, strict=False)
    assert inspect.signature(export).parameters["strict"].default == True  # noqa: E712
    in_torch = eval("lambda *args: export(*args)", {"__name__": "torch.onnx", "export": export})
    assert is_strict(in_torch) == today
    compat.revert_all()
    assert (is_strict(export), str(inspect.signature(export))) == (today, signature)


def test_settings_reach_threads_and_their_cache_keys():
    dynamo, inductor = torch._dynamo.config, torch._inductor.config
    compat.apply_all(written_for="2.6")
    with ThreadPoolExecutor(1) as pool:

        def seen():
            return pool.submit(
                lambda: (inductor.save_config_portable()["max_fusion_size"], inductor.get_hash())
            ).result()

        before = seen()
        with inductor.patch(max_fusion_size=7):
            assert seen()[0] == 7
            assert seen()[1] != before[1]
        assert seen() == before
        dynamo.reorderable_logging_functions.add(print)
        assert pool.submit(lambda: print in dynamo.reorderable_logging_functions).result()
        dynamo.reorderable_logging_functions.remove(print)


def test_a_setting_that_decorates_a_forward_reaches_threads():
    config = torch._inductor.config

    class Threaded(nn.Module):
        @config.patch(max_fusion_size=7)
        def forward(self):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(getattr, config, "max_fusion_size").result()

    compat.apply_all(written_for="2.6")
    assert Threaded()() == 7


@pytest.mark.skipif(compat.torch_matches("<2.12"), reason="this torch has the race")
def test_what_torch_sets_for_a_while_stays_in_its_thread():
    compat.apply_all(written_for="2.6")
    config, seen = torch._inductor.config, []

    def look():
        seen.append(config.max_fusion_size)

    thread = threading.Thread(target=look)
    code = "with config.patch(max_fusion_size=7): thread.start(); thread.join(); look()"
    exec(code, {"__name__": "torch._inductor.compile_fx", "config": config, "thread": thread, "look": look})
    assert seen == [config.max_fusion_size, 7]
