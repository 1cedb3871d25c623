"""A resume that builds its scheduler after loading the optimizer, against an unbroken run."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import compat

SCHEDULERS = {
    "linear": lambda o: schedules.LinearLR(o, 0.1, total_iters=9),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (step + 1)),
    "one cycle": lambda o: schedules.OneCycleLR(o, 1.0, 20),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.1, 1.0, 7),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.LinearLR(o, total_iters=9), schedules.StepLR(o, 2)]
    ),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.ExponentialLR(o, 0.5)], [2]
    ),
}


def adam(rate=1.0):
    return torch.optim.Adam([{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "lr": 0.5}], lr=rate)


def settings(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen += [
            float(value)
            for each in scheduler.optimizer.param_groups
            for value in (each["lr"], each["betas"][0])
        ]
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def resume(build, rate=1.0, before=lambda optimizer: None, after=lambda optimizer: None):
    settings(old := build(adam(rate)), 4)
    (optimizer := adam()).load_state_dict(copy.deepcopy(old.optimizer.state_dict()))
    before(optimizer)
    new = build(optimizer)
    after(optimizer)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    return new, old


@pytest.mark.parametrize("name", SCHEDULERS)
def test_it_goes_on_as_an_unbroken_run(name):
    new, old = resume(SCHEDULERS[name])
    assert settings(new, 4) != settings(old, 4)
    compat.apply_all()
    new, old = resume(SCHEDULERS[name])
    assert settings(new, 4) == settings(old, 4)


def test_a_tensor_rate_is_filled_in_place():
    compat.apply_all()
    rates = []
    new, old = resume(
        SCHEDULERS["linear"], torch.tensor(1.0), after=lambda o: rates.append(o.param_groups[0]["lr"])
    )
    assert new.optimizer.param_groups[0]["lr"] is rates[0]
    assert settings(new, 4) == settings(old, 4)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_optimizer_is_saved_and_loaded_in_between_as_by_accelerate(kind):
    compat.apply_all()
    new, old = resume(SCHEDULERS["linear"], kind(1.0), after=lambda o: o.load_state_dict(o.state_dict()))
    assert settings(new, 4) == settings(old, 4)


def test_an_optimizer_that_finds_its_own_rate_as_transformers_adafactor():
    compat.apply_all()
    optimizer = adam()
    optimizer.param_groups[0].update(lr=None, initial_lr=0.25)
    scheduler = SCHEDULERS["lambda"](optimizer)
    scheduler.load_state_dict(scheduler.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rate_that_the_job_sets_stays(when):
    def rate():
        new, _ = resume(
            SCHEDULERS["linear"], **{when: lambda optimizer: optimizer.param_groups[0].update(lr=0.3)}
        )
        return new.optimizer.param_groups[0]["lr"]

    want = rate()
    compat.apply_all()
    assert rate() == want


def test_a_new_schedule_on_a_loaded_optimizer_starts_from_its_own_rate():
    compat.apply_all()
    settings(old := SCHEDULERS["lambda"](adam()), 4)
    (optimizer := adam()).load_state_dict(old.optimizer.state_dict())
    new = SCHEDULERS["lambda"](optimizer)
    new.load_state_dict(new.state_dict())
    assert optimizer.param_groups[0]["lr"] == 1.0
