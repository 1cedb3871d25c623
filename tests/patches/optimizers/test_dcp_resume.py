"""A job that is saved and resumed goes on as the unbroken one does."""

import contextlib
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
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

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


class DelegatesItsStateDict(Delegating):
    def state_dict(self):
        return self.parts[0].state_dict()

    def load_state_dict(self, state_dict):
        self.parts[0].load_state_dict(state_dict)


class CountsEverywhere(optim.Optimizer):
    """Its state has lists, numbers and other shapes, and its first step adds a count to the group."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in [p for p in group["params"] if p.grad is not None]:
                state = self.state[p] or {"updates": 0, "sums": [p.new_zeros(1), torch.zeros_like(p)]}
                self.state[p] = state
                state["updates"] += 1
                state["sums"][0] += p.grad.abs().sum()
                state["sums"][1] += p.grad
                p -= group["lr"] * state["sums"][1] / state["sums"][0] / group["count"] / state["updates"]


@pytest.mark.parametrize("kind", [DelegatesItsStateDict, CountsEverywhere])
def test_unusual_state_is_loaded_despite_gradients(kind, tmp_path):
    old, new = Job(kind), Job(kind)
    old.train("ab")
    new.backward("ab")
    resume(old, new, tmp_path)
    assert_go_on_alike(old, new)


@every_kind
def test_a_read_takes_no_step_while_gradients_exist(kind):
    new, steps = Job(kind), []
    new.backward("ab")
    new.optimizer.register_step_pre_hook(lambda *args: steps.append(args))
    compat.apply_all()
    new.state_dict()
    assert not new.optimizer.state and not steps


@every_kind
@both_layouts
def test_a_checkpoint_from_before_the_first_step_resumes_despite_gradients(kind, flatten, tmp_path):
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    new.backward("ab")
    resume(old, new, tmp_path)
    assert_go_on_alike(Job(kind), new)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_read_leaves_half_precision_weights_alone(has_gradients):
    compat.apply_all()
    model = nn.Linear(2, 2).half()
    before, optimizer = copy.deepcopy(model.state_dict()), optim.Adam(model.parameters())
    if has_gradients:
        model(torch.ones(2).half()).sum().backward()
    assert get_optimizer_state_dict(model, optimizer)["state"]["weight"]["step"] == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@every_kind
@both_layouts
@pytest.mark.parametrize("sets", [False, True])
def test_the_state_dict_is_itself_what_is_loaded(kind, flatten, sets, tmp_path):
    compat.apply_all()
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("ab")
    dcp.save(old.state_dict(), checkpoint_id=tmp_path)
    new.model.load_state_dict(old.model.state_dict())
    new.model["b"].requires_grad_(False)
    new.backward("a")
    dcp.load(state := new.state_dict(), checkpoint_id=tmp_path)
    if sets:
        new.optimizer.state.clear()
        new.load_state_dict(state)
    assert_go_on_alike(old, new)


@both_layouts
def test_two_models_with_the_same_names_get_their_own_state(flatten, tmp_path):
    compat.apply_all()
    olds, news = ({key: Job(flatten_optimizer_state_dict=flatten) for key in "xy"} for _ in range(2))
    for key in "xyy":
        olds[key].train("ab")
    dcp.save(olds, checkpoint_id=tmp_path)
    for key, new in news.items():
        new.model.load_state_dict(olds[key].model.state_dict())
        new.backward("ab")
    dcp.load({key: new.state_dict() for key, new in news.items()}, checkpoint_id=tmp_path)
    for key in "xy":
        assert_go_on_alike(olds[key], news[key])


def test_an_entry_that_the_job_took_out_is_not_loaded(tmp_path):
    compat.apply_all()
    old, new = Job(), Job()
    old.train("ab")
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    state = new.state_dict()
    del state["state"]["b.weight"]
    dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
    assert "b.weight" not in state["state"]
    assert [int(new.optimizer.state[p]["step"]) for p in new.parameters()] == [2, 2, 0, 2]


def without_state_of(names, state):
    if "state" in state:
        return {
            **state,
            "state": {key: entry for key, entry in state["state"].items() if key[0] not in names},
        }
    return {key: value for key, value in state.items() if key[:7] not in [f"state.{name}" for name in names]}


@every_kind
@both_layouts
@pytest.mark.parametrize(("lost", "has_gradients"), [("ab", False), ("b", False), ("b", True)])
def test_a_checkpoint_that_lost_state_is_refused(kind, flatten, lost, has_gradients, tmp_path):
    compat.apply_all()
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("ab")
    dcp.save({"optimizer": without_state_of(lost, old.state_dict())}, checkpoint_id=tmp_path)
    new.backward("ab" if has_gradients else "")
    with pytest.raises(dcp.CheckpointException) as refusal:
        dcp.load({"optimizer": new}, checkpoint_id=tmp_path)
    assert "strict=False" in str(refusal.value.failures[0][0])


@both_layouts
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_state_dict_that_lost_state_is_refused(flatten, has_gradients):
    compat.apply_all()
    old, new = (Job(flatten_optimizer_state_dict=flatten) for _ in range(2))
    old.train("ab")
    new.backward("ab" if has_gradients else "")
    with pytest.raises((KeyError, RuntimeError), match="strict=False"):
        new.load_state_dict(without_state_of("b", old.state_dict()))


@both_layouts
def test_a_stage_of_a_pipeline_starts_its_unused_parameter_afresh(flatten, tmp_path):
    old = Job(names="abc", flatten_optimizer_state_dict=flatten)
    new = Job(flatten_optimizer_state_dict=flatten, strict=False)
    old.train("ac")
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    compat.apply_all()
    dcp.load({"optimizer": new}, checkpoint_id=tmp_path)
    assert [int(new.optimizer.state[p].get("step", 0)) for p in new.parameters()] == [2, 2, 0, 0]


def test_an_optimizer_that_needs_a_closure_is_still_saved():
    compat.apply_all()
    job = Job(optim.LBFGS)
    job.backward("a")
    state = job.state_dict()
    assert (state["state"], state["param_groups"][0]["lr"], job.model["b"].weight.grad) == ({}, 0.1, None)


@every_kind
@both_layouts
@pytest.mark.parametrize("patched_save", [False, True])
def test_a_parameter_never_had_a_gradient(kind, flatten, patched_save, tmp_path):
    is_complete = patched_save and kind in (optim.AdamW, optim.Adafactor)
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten, strict=is_complete) for _ in range(2))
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
    old, new = (Job(flatten_optimizer_state_dict=flatten, strict=saved == "ab") for _ in range(2))
    old.train(saved)
    new.train(present)
    resume(old, new, tmp_path, patched_save=False)
    assert_go_on_alike(old, new)


@both_layouts
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
@pytest.mark.parametrize(("trained", "frozen_on_resume"), [("ab", True), ("a", True), ("a", False)])
def test_frozen_parameters(flatten, kind, trained, frozen_on_resume, tmp_path):
    old, new = (Job(kind, flatten_optimizer_state_dict=flatten, strict=frozen_on_resume) for _ in range(2))
    old.train(trained)
    old.model["b"].requires_grad_(False)
    new.model["b"].requires_grad_(not frozen_on_resume)
    resume(old, new, tmp_path)
    assert_go_on_alike(old, new)


@every_kind
@pytest.mark.parametrize("options", [{}, {"full_state_dict": True}, {"cpu_offload": True}], ids=str)
def test_frozen_state_is_loaded_for_every_optimizer(kind, options, tmp_path):
    old, new = Job(kind, **options), Job(kind, **options)
    old.train("ab")
    new.model["b"].requires_grad_(False)
    resume(old, new, tmp_path)
    assert_go_on_alike(old, new)


@pytest.mark.parametrize("trained", ["a", "ab"])
def test_a_full_state_dict(trained):
    old, new = Job(full_state_dict=True), Job(full_state_dict=True, strict=trained == "ab")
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


@contextlib.contextmanager
def shared_folder():
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    yield folder[0]
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])


def sharded_resume(trained, frozen, patched_save, kind=optim.AdamW):
    old, new = (Job(kind, sharded=True, strict=patched_save or trained == "ab") for _ in range(2))
    old.train(trained)
    new.model["b"].requires_grad_(not frozen)
    new.backward("a")
    with shared_folder() as folder:
        resume(old, new, folder, patched_save)
    assert_go_on_alike(old, new)


def sharded_with_another_librarys_optimizer():
    sharded_resume("ab", frozen=True, patched_save=True, kind=NotTorchs)


class KeepsRowSums(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for p in [p for p in self.param_groups[0]["params"] if p.grad is not None]:
            self.state[p]["rows"] = p.grad.sum(1) if p.ndim == 2 else p.grad.clone()


def state_of_unknown_sharding_raises_only_when_it_is_needed():
    old, new = Job(KeepsRowSums, sharded=True), Job(KeepsRowSums, sharded=True)
    old.train("ab")
    new.model["b"].requires_grad_(False)
    with shared_folder() as folder:
        resume(old, new, folder)
    new.train("a")
    new.model.requires_grad_(True)
    with pytest.raises(RuntimeError, match=r"state for b\.weight, which was not loaded"):
        new.train("ab")


def broadcast(trained, *, frozen=False, gradients="", kind=optim.AdamW, strict=True):
    compat.revert_all()
    old = Job(kind, sharded=True, full_state_dict=True)
    new = Job(kind, sharded=True, full_state_dict=True, broadcast_from_rank0=True, strict=strict)
    old.train(trained)
    state = copy.deepcopy(old.state_dict())
    compat.apply_all()
    new.model.load_state_dict(old.model.state_dict())
    new.model["b"].requires_grad_(not frozen)
    new.backward(gradients)
    new.load_state_dict(state if dist.get_rank() == 0 else {})
    assert_go_on_alike(old, new)


def a_broadcast_reaches_every_rank():
    broadcast("ab")
    broadcast("ab", frozen=True)
    broadcast("ab", gradients="ab", kind=NotTorchs)
    broadcast("a", strict=False)


def a_broadcast_that_lacks_state_raises_on_every_rank():
    with pytest.raises((KeyError, RuntimeError), match="strict=False"):
        broadcast("a")


def one_rank_reads_alone():
    job = Job(optim.Adafactor, sharded=True)
    job.backward("a")
    if dist.get_rank() == 0:
        assert job.state_dict()["state"]["b.weight"]["step"] == 0
    dist.all_reduce(total := torch.ones(1, device=rank_device()))
    assert total == 2


class Fsdp1Job(Job):
    def __init__(self, kind):
        super().__init__(kind)
        layers = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
        self.model = FullyShardedDataParallel(layers, device_id=rank_device(), use_orig_params=True)
        self.optimizer = kind(self.model.parameters(), lr=0.1)

    def backward(self, names):
        self.model(torch.ones(2, device=rank_device())).square().sum().backward()


def fsdp1_with_gradients():
    for kind in (optim.AdamW, NotTorchs):
        old, new = Fsdp1Job(kind), Fsdp1Job(kind)
        old.train("ab")
        new.backward("ab")
        with shared_folder() as folder:
            dcp.save({"optimizer": old}, checkpoint_id=folder)
            dcp.load({"optimizer": new}, checkpoint_id=folder)
        if kind is NotTorchs:
            with pytest.raises(RuntimeError, match="which was not loaded"):
                new.train("ab")
            continue
        with torch.no_grad():
            for ours, theirs in zip(new.parameters(), old.parameters(), strict=True):
                ours.copy_(theirs)
        assert_go_on_alike(old, new)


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
        sharded_with_another_librarys_optimizer,
        state_of_unknown_sharding_raises_only_when_it_is_needed,
        a_broadcast_reaches_every_rank,
        a_broadcast_that_lacks_state_raises_on_every_rank,
        one_rank_reads_alone,
        fsdp1_with_gradients,
    ]
)
