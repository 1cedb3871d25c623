"""`sequential_lr` and `sequential_lr_resume`, against float rates and unbroken runs on stock torch."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import compat

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter")
PATCHES = ["sequential_lr", "sequential_lr_resume"]


@pytest.fixture(params=[PATCHES, PATCHES[::-1]], ids=["in order", "reversed"])
def patch(request):
    return lambda: [compat.apply(name, strict=True) for name in request.param]


def sgd(rate=float):
    return torch.optim.SGD([{"params": [torch.ones(1)], "lr": rate(value)} for value in (1.0, 0.25)])


def phases(optimizer):
    return [
        schedules.LinearLR(optimizer, 0.1, total_iters=2),
        schedules.ExponentialLR(optimizer, 0.5),
        schedules.CosineAnnealingLR(optimizer, 6),
    ]


def sequence(rate=float, milestones=(2, 5), **options):
    optimizer = sgd(rate)
    return schedules.SequentialLR(optimizer, phases(optimizer), list(milestones), **options)


def rates(scheduler, steps=9):
    seen = []
    for _ in range(steps):
        seen.append([float(group["lr"]) for group in scheduler.optimizer.param_groups])
        assert [float(rate) for rate in scheduler.get_last_lr()] == seen[-1]
        scheduler.optimizer.step()
        scheduler.step()
    return torch.tensor(seen)


def test_a_healthy_schedule_and_its_state_are_unchanged(patch):
    stock = sequence()
    patch()
    patched = sequence()
    assert patched.state_dict() == stock.state_dict()
    assert torch.equal(rates(patched), rates(stock))
    assert not any(compat.status()[name].mattered for name in PATCHES)


def test_a_tensor_rate_follows_the_float_rate_and_stays_the_callers_tensor(patch):
    expected = rates(sequence())
    patch()
    optimizer = sgd(torch.tensor)
    own = optimizer.param_groups[0]["lr"]
    torch.testing.assert_close(rates(schedules.SequentialLR(optimizer, phases(optimizer), [2, 5])), expected)
    assert optimizer.param_groups[0]["lr"] is own


@pytest.mark.skipif(compat.torch_matches(">=2.10"), reason="the groups share the tensor in stock too")
def test_groups_that_began_with_one_tensor_get_their_own_rates(patch):
    def decaying(rate):
        optimizer = torch.optim.SGD([{"params": [torch.ones(1)]} for _ in range(2)], lr=rate)
        decay = schedules.MultiplicativeLR(optimizer, [lambda _: 0.9, lambda _: 0.5])
        return schedules.SequentialLR(optimizer, [schedules.ConstantLR(optimizer, 1.0), decay], [2])

    expected = rates(decaying(1.0))
    patch()
    torch.testing.assert_close(rates(decaying(torch.tensor(1.0))), expected)


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize(("milestones", "skipped"), [((0, 3), 1), ((0, 0), 2)])
def test_phases_of_no_steps_are_skipped(patch, rate, milestones, skipped):
    optimizer = sgd()
    expected = rates(schedules.SequentialLR(optimizer, phases(optimizer)[skipped:], milestones[skipped:]))
    patch()
    torch.testing.assert_close(rates(sequence(rate, milestones)), expected)
    assert bool(compat.status()["sequential_lr"].mattered) == compat.torch_matches("<2.13")


def test_a_state_saved_with_the_patches_goes_on_without_them(patch):
    patch()
    saved = sequence(milestones=(0, 5))
    rates(saved, 3)
    states = copy.deepcopy((saved.optimizer.state_dict(), saved.state_dict()))
    expected = rates(saved)
    compat.revert_all()
    resumed = sequence(milestones=(0, 5))
    resumed.optimizer.load_state_dict(states[0])
    resumed.load_state_dict(states[1])
    assert torch.equal(rates(resumed), expected)


@pytest.mark.parametrize(("rate", "milestones"), [(float, (2, 5)), (torch.tensor, (0, 3))])
def test_last_epoch_goes_on_as_the_unbroken_run(patch, rate, milestones):
    patch()
    unbroken = rates(sequence(rate, milestones))
    for done in range(1, 8):
        assert torch.equal(rates(sequence(rate, milestones, last_epoch=done - 1), 9 - done), unbroken[done:])
    assert compat.status()["sequential_lr_resume"].mattered


@pytest.mark.parametrize("done", [2, 4, 7])
def test_phases_may_have_the_last_epoch_too(patch, done):
    def build(optimizer, last_epoch):
        own = [
            schedules.ExponentialLR(optimizer, 0.5, last_epoch=last_epoch),
            schedules.CosineAnnealingWarmRestarts(optimizer, 2, T_mult=2, last_epoch=last_epoch),
        ]
        return schedules.SequentialLR(optimizer, own, [4], last_epoch=last_epoch)

    unbroken = build(sgd(), -1)
    expected = rates(unbroken, 12)[done:]
    patch()
    assert torch.equal(rates(build(unbroken.optimizer, done - 1), 12 - done), expected)


class NotTorchs(schedules.ExponentialLR):
    pass


@pytest.mark.parametrize(("kind", "own_epoch"), [(NotTorchs, 3), (schedules.ExponentialLR, 1)])
def test_a_phase_that_we_cannot_place_stays_as_in_stock(patch, kind, own_epoch):
    def resumed():
        optimizer = sequence().optimizer
        own = [kind(optimizer, factor, last_epoch=own_epoch) for factor in (0.5, 0.9)]
        return schedules.SequentialLR(optimizer, own, [6], last_epoch=3)

    stock = rates(resumed())
    patch()
    assert torch.equal(rates(resumed()), stock)
