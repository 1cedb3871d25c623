"""A job that is saved and resumed goes on as the unbroken one does."""

import copy
import functools
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import compat

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class NotTorchs(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class Job:
    def __init__(self, kind=optim.AdamW, names="ab", sharded=False, **options):
        torch.manual_seed(0)
        self.model = nn.ModuleDict({name: nn.Linear(2, 3) for name in names})
        for layer in self.model.values() if sharded else ():
            fully_shard(layer.to(rank_device()), mesh=init_device_mesh(rank_device().type, (2,)))
        self.optimizer, self.options = kind(self.model.parameters(), lr=0.1), StateDictOptions(**options)

    def backward(self, names):
        for name in names:
            layer = self.model[name]
            layer(torch.ones(2, device=layer.weight.device)).square().sum().backward()

    def train(self, names):
        for _ in range(2):
            self.backward(names)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [
            p.detach().full_tensor() if hasattr(p, "placements") else p.clone() for p in self.parameters()
        ]

    def parameters(self):
        return list(self.model.parameters())

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.optimizer, options=self.options)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.optimizer, state, options=self.options)


def switch(patched):
    compat.apply_all() if patched else compat.revert_all()


def resume(old, new, folder, patched_save=True, patched_load=True):
    switch(patched_save)
    dcp.save({"optimizer": old}, checkpoint_id=folder)
    switch(patched_load)
    new.model.load_state_dict(old.model.state_dict())
    dcp.load({"optimizer": new}, checkpoint_id=folder)


def assert_go_on_alike(old, new):
    for job in (old, new):
        job.model.requires_grad_(True)
        job.optimizer.zero_grad()
    torch.testing.assert_close(new.train("ab"), old.train("ab"), rtol=0, atol=0)


DAMPENED = functools.partial(optim.SGD, momentum=0.9, dampening=0.5)
every_kind = pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor, optim.Rprop, DAMPENED, NotTorchs])
both_layouts = pytest.mark.parametrize("flatten", [False, True])


@every_kind
@both_layouts
def test_gradients_are_present(kind, flatten, tmp_path):
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("ab")
    new.backward("ab")
    gradients = [(p.grad, p.grad.clone()) for p in new.parameters()]
    resume(old, new, tmp_path)
    for parameter, (gradient, values) in zip(new.parameters(), gradients, strict=True):
        assert parameter.grad is gradient and torch.equal(gradient, values)
    assert_go_on_alike(old, new)
    assert outcome("dcp_resume")


@every_kind
def test_a_save_before_the_first_step_changes_no_update(kind):
    stock, saved = Job(kind), Job(kind)
    compat.apply("dcp_resume")
    for job in (stock, saved):
        job.backward("ab")
    saved.state_dict()
    torch.testing.assert_close(saved.train("ab"), stock.train("ab"), rtol=0, atol=0)


class Delegating(optim.Optimizer):
    """Like `ZeroRedundancyOptimizer`, it leaves its own state empty."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.parts = [optim.Adam(self.param_groups[0]["params"], lr)]

    def step(self, closure=None):
        self.parts[0].step()


class Stateless(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(("kind", "scheduled"), [(optim.SGD, False), (Delegating, False), (Stateless, True)])
def test_a_save_takes_no_step_where_empty_state_is_complete(kind, scheduled):
    compat.apply_all()
    job, steps = Job(kind), []
    if scheduled:
        optim.lr_scheduler.StepLR(job.optimizer, 1)
    job.backward("ab")
    job.optimizer.step()
    job.optimizer.register_step_post_hook(lambda *args: steps.append(args))
    job.state_dict()
    assert not steps
    assert not outcome("dcp_resume")


class Langevin(optim.Optimizer):
    """It keeps no state, and its decay, its noise and its count do not depend on the rate."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                p.mul_(0.9).add_(torch.randn_like(p) / group["count"] - group["lr"] * p.grad)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_save_changes_no_update_of_an_optimizer_without_state(has_stepped):
    def weights(saves):
        job = Job(Langevin)
        job.backward("ab")
        if has_stepped:
            job.optimizer.step()
        for _ in range(saves):
            job.state_dict()
        return job.train("ab")

    compat.apply_all()
    torch.testing.assert_close(weights(saves=2), weights(saves=0), rtol=0, atol=0)
    assert not outcome("dcp_resume")


def test_a_new_optimizer_that_delegates_is_reported():
    compat.apply_all()
    job = Job(Delegating)
    job.backward("ab")
    job.state_dict()
    assert not job.optimizer.parts[0].state
    assert "Call zero_grad() before a load" in outcome("dcp_resume")


def test_an_optimizer_that_needs_a_closure_is_still_saved():
    compat.apply_all()
    job = Job(optim.LBFGS)
    job.backward("a")
    state = job.state_dict()
    assert (state["state"], state["param_groups"][0]["lr"], job.model["b"].weight.grad) == ({}, 0.1, None)
    assert "not mended" in outcome("dcp_resume")


@every_kind
@both_layouts
@pytest.mark.parametrize("patched_save", [False, True])
def test_a_parameter_never_had_a_gradient(kind, flatten, patched_save, tmp_path):
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("a")
    resume(old, new, tmp_path, patched_save)
    assert len(old.optimizer.state) == 2
    assert_go_on_alike(old, new)


@both_layouts
def test_stock_torch_loads_a_checkpoint_with_an_unused_parameter(flatten, tmp_path):
    old, new = (Job(flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("a")
    resume(old, new, tmp_path, patched_load=False)
    assert_go_on_alike(old, new)


@both_layouts
@pytest.mark.parametrize(("saved", "present"), [("a", "ab"), ("ab", "a")])
def test_a_load_into_an_optimizer_that_has_stepped(flatten, saved, present, tmp_path):
    old, new = (Job(flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train(saved)
    new.train(present)
    resume(old, new, tmp_path, patched_save=False)
    assert_go_on_alike(old, new)


@both_layouts
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
@pytest.mark.parametrize(("trained", "frozen_on_resume"), [("ab", True), ("a", True), ("a", False)])
def test_frozen_parameters(flatten, kind, trained, frozen_on_resume, tmp_path):
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train(trained)
    old.model["b"].requires_grad_(False)
    new.model["b"].requires_grad_(not frozen_on_resume)
    resume(old, new, tmp_path)
    assert_go_on_alike(old, new)


def test_frozen_state_that_we_cannot_lay_out_is_reported(tmp_path):
    old, new = Job(NotTorchs), Job(NotTorchs)
    old.train("ab")
    new.model["b"].requires_grad_(False)
    resume(old, new, tmp_path)
    assert "state for b.bias, which is not loaded" in outcome("dcp_resume")


@pytest.mark.parametrize("trained", ["a", "ab"])
def test_a_full_state_dict(trained):
    old, new = Job(full_state_dict=True), Job(full_state_dict=True)
    old.train(trained)
    state = old.state_dict()
    compat.apply_all()
    new.model.load_state_dict(old.model.state_dict())
    new.model["b"].requires_grad_(trained == "a")
    new.load_state_dict(copy.deepcopy(state))
    assert_go_on_alike(old, new)


@both_layouts
def test_a_renamed_parameter_still_raises(flatten, tmp_path):
    compat.apply_all()
    old, new = (Job(names=names, flatten_optimizer_state_dict=flatten) for names in ("ab", "ac"))
    old.train("ab")
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"optimizer": new}, checkpoint_id=tmp_path)


def test_a_healthy_resume_is_no_outcome(tmp_path):
    old, new = Job(), Job()
    old.train("ab")
    resume(old, new, tmp_path)
    assert_go_on_alike(old, new)
    assert not outcome("dcp_resume")


def sharded_resume(trained, frozen, patched_save):
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    old, new = Job(sharded=True), Job(sharded=True)
    old.train(trained)
    new.model["b"].requires_grad_(not frozen)
    new.backward("a")
    resume(old, new, folder[0], patched_save)
    assert_go_on_alike(old, new)
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def sharded_with_an_unused_parameter():
    sharded_resume("a", frozen=False, patched_save=False)
    sharded_resume("a", frozen=False, patched_save=True)


def sharded_with_a_frozen_parameter():
    sharded_resume("ab", frozen=True, patched_save=False)


def a_full_state_dict_with_a_sharded_frozen_parameter():
    old, new = (Job(sharded=True, full_state_dict=True) for _ in range(2))
    old.train("ab")
    new.model.load_state_dict(old.model.state_dict())
    new.model["b"].requires_grad_(False)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_go_on_alike(old, new)


failures, test_scenario = as_tests(
    [
        sharded_with_an_unused_parameter,
        sharded_with_a_frozen_parameter,
        a_full_state_dict_with_a_sharded_frozen_parameter,
    ]
)
