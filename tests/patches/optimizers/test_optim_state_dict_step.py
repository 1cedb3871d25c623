import copy
import functools
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import compat

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class CountsInItsGroup(optim.Optimizer):
    """Like the fused optimizers of other libraries, and with a state that does not start at zero."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                scale = self.state[parameter].setdefault("scale", torch.ones_like(parameter))
                scale.mul_(0.5).add_(parameter.grad.abs())
                parameter -= group["lr"] * parameter.grad / scale / group["step"]


def with_decay(kind, **options):
    return functools.partial(kind, weight_decay=0.1, **options)


OPTIMIZERS = {
    **{
        name: with_decay(getattr(optim, name))
        for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Adagrad", "Adafactor", "ASGD")
    },
    "amsgrad": with_decay(optim.Adam, amsgrad=True, foreach=True),
    "fused": with_decay(optim.AdamW, fused=True),
    "RMSprop": with_decay(optim.RMSprop, momentum=0.9, centered=True),
    "Rprop": optim.Rprop,
    "SGD": with_decay(optim.SGD, momentum=0.9),
    "dampened SGD": with_decay(optim.SGD, momentum=0.9, dampening=0.5),
    "not torch's": CountsInItsGroup,
}
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)


@pytest.fixture
def fresh(device):
    compat.apply("optim_state_dict_step", strict=True)

    def build(kind):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2, device=device)
        return model, kind(model.parameters(), lr=0.1)

    return build


def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.ones_like(model.weight)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]


@every_optimizer
def test_reading_changes_no_update(kind, fresh):
    model, optimizer = fresh(kind)
    for _ in range(2):
        assert get_optimizer_state_dict(model, optimizer)["state"]["weight"]
    assert train(model, optimizer) == train(*fresh(kind))


@every_optimizer
def test_a_checkpoint_from_before_the_first_step_resumes_as_fresh(kind, fresh):
    saved = copy.deepcopy(get_optimizer_state_dict(*fresh(kind)))
    model, optimizer = fresh(kind)
    set_optimizer_state_dict(model, optimizer, saved)
    assert train(model, optimizer) == train(*fresh(kind))


@pytest.mark.parametrize("patched_when", ["saving", "loading", "both"])
@pytest.mark.parametrize("name", ["Adam", "Rprop", "dampened SGD", "not torch's"])
def test_a_trained_checkpoint_resumes(name, patched_when, fresh, tmp_path):
    trained, resumed = fresh(OPTIMIZERS[name]), fresh(OPTIMIZERS[name])
    if patched_when == "loading":
        compat.revert_all()
    train(*trained)
    dcp.save(get_optimizer_state_dict(*trained), checkpoint_id=tmp_path)

    compat.revert_all() if patched_when == "saving" else compat.apply("optim_state_dict_step")
    resumed[0].load_state_dict(trained[0].state_dict())
    template = get_optimizer_state_dict(*resumed)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(*resumed, template)
    assert train(*resumed) == train(*trained)


@pytest.mark.parametrize("name", ["Adam", "dampened SGD"])
def test_loading_in_place_without_set_still_works(name, fresh, tmp_path):
    trained, resumed = fresh(OPTIMIZERS[name]), fresh(OPTIMIZERS[name])
    train(*trained)
    dcp.save(get_optimizer_state_dict(*trained), checkpoint_id=tmp_path)
    resumed[0].load_state_dict(trained[0].state_dict())
    dcp.load(get_optimizer_state_dict(*resumed), checkpoint_id=tmp_path)
    assert train(*resumed) == train(*trained)


@pytest.mark.parametrize("name", ["Adam", "dampened SGD"])
def test_reading_in_mid_training_changes_nothing(name, fresh):
    model, optimizer = fresh(OPTIMIZERS[name])
    train(model, optimizer, steps=1)
    get_optimizer_state_dict(model, optimizer)
    assert train(model, optimizer, steps=2) == train(*fresh(OPTIMIZERS[name]))


def train_weight_alone(model, optimizer):
    model.weight.square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("name", ["Adam", "Rprop", "dampened SGD", "not torch's"])
def test_a_parameter_with_no_gradient_yet_stays_in_the_checkpoint(name, fresh, tmp_path):
    read, unread = fresh(OPTIMIZERS[name]), fresh(OPTIMIZERS[name])
    get_optimizer_state_dict(*read)
    for job in (read, read, unread, unread):
        train_weight_alone(*job)
    dcp.save(get_optimizer_state_dict(*read), checkpoint_id=tmp_path)
    dcp.load(get_optimizer_state_dict(*fresh(OPTIMIZERS[name])), checkpoint_id=tmp_path)
    assert train(*read) == train(*unread)


def test_a_step_with_a_closure_starts_afresh(fresh):
    def step(model, optimizer):
        optimizer.step(lambda: model.weight.sum().backward())
        return model.weight.tolist()

    read, unread = fresh(OPTIMIZERS["dampened SGD"]), fresh(OPTIMIZERS["dampened SGD"])
    get_optimizer_state_dict(*read)
    assert step(*read) == step(*unread)


def test_a_closure_leaves_an_unused_parameter_in_the_checkpoint(fresh):
    model, optimizer = fresh(OPTIMIZERS["dampened SGD"])
    get_optimizer_state_dict(model, optimizer)
    optimizer.step(lambda: model.weight.sum().backward())
    assert set(get_optimizer_state_dict(model, optimizer)["state"]) == {"weight", "bias"}


def test_an_unused_parameter_takes_the_rate_of_its_first_update_after_a_resume(fresh):
    read, resumed, unread = (fresh(optim.Rprop) for _ in range(3))
    get_optimizer_state_dict(*read)
    for job in (read, unread):
        train_weight_alone(*job)
        job[1].param_groups[0]["lr"] = 0.5
    resumed[0].load_state_dict(read[0].state_dict())
    set_optimizer_state_dict(*resumed, copy.deepcopy(get_optimizer_state_dict(*read)))
    assert train(*resumed) == train(*unread)


class CountsOnItself(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.count, self.helper = 0, types.SimpleNamespace(count=torch.tensor(0))

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        self.helper.count += 1
        for parameter in self.param_groups[0]["params"]:
            scale = self.param_groups[0]["lr"] / self.count / self.helper.count
            parameter -= scale * parameter.grad * torch.rand_like(parameter)


class KeepsAnObject(CountsInItsGroup):
    def step(self, closure=None):
        super().step()
        self.state[self.param_groups[0]["params"][0]].setdefault("preconditioner", object())


@pytest.mark.parametrize("kind", [CountsOnItself, KeepsAnObject])
def test_what_lies_outside_the_tensors_is_taken_back_too(kind, fresh):
    expected = train(*fresh(kind))
    job = fresh(kind)
    for _ in range(2):
        get_optimizer_state_dict(*job)
    assert train(*job) == expected


class KeepsOnlyACount(CountsInItsGroup):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = count = self.state[parameter].get("count", 0) + 1
            parameter -= self.param_groups[0]["lr"] * parameter.grad / count


def test_one_real_step_is_not_taken_for_the_dummy_step(fresh):
    trained, resumed = fresh(KeepsOnlyACount), fresh(KeepsOnlyACount)
    train(*trained, steps=1)
    resumed[0].load_state_dict(trained[0].state_dict())
    set_optimizer_state_dict(*resumed, copy.deepcopy(get_optimizer_state_dict(*trained)))
    assert train(*resumed) == train(*trained)


class DecaysAtAnyRate(CountsInItsGroup):
    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter *= 0.9


def test_weights_that_the_dummy_step_changed_are_refused_unless_they_were_loaded(fresh):
    model, optimizer = fresh(DecaysAtAnyRate)
    weights = copy.deepcopy(model.state_dict())
    get_optimizer_state_dict(model, optimizer)
    with pytest.raises(RuntimeError, match="that step changed the weights"):
        train(model, optimizer)
    model.load_state_dict(weights)
    optimizer.zero_grad()
    assert train(model, optimizer) == train(*fresh(DecaysAtAnyRate))


def test_a_hook_still_gets_the_step_in_which_it_builds_what_is_loaded(fresh):
    job, averages = fresh(OPTIMIZERS["Adam"]), {}
    job[1].register_step_post_hook(
        lambda *args: averages.setdefault("weight", job[0].weight.detach().clone())
    )
    get_optimizer_state_dict(*job)
    assert set(averages) == {"weight"}
    assert train(*job) == train(*fresh(OPTIMIZERS["Adam"]))


def test_a_resume_leaves_no_step_hook(fresh):
    trained, resumed = fresh(CountsInItsGroup), fresh(CountsInItsGroup)
    train(*trained)
    set_optimizer_state_dict(*resumed, copy.deepcopy(get_optimizer_state_dict(*trained)))
    assert not resumed[1]._optimizer_step_pre_hooks and not resumed[1]._optimizer_step_post_hooks
