"""What `inspect`, `pickle`, `copy`, subclasses and `mock` see of each public name that a patch edits."""

import copy
import functools
import importlib
import inspect
import pickle
import re
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.differential import BadInput, Comparison, jobs
from torch.optim import lr_scheduler

import compat
from compat._engine import registry
from compat._engine.declaration import edits_here


@pytest.fixture(scope="module")
def comparison():
    with Comparison() as made:
        yield made


def is_public(target):
    return not any(name.startswith("_") and name != "__init__" for name in re.split("[.:]", target))


PUBLIC = sorted(
    {
        edit.target
        for patch in registry.patches.values()
        for edit in edits_here(patch)
        if compat.torch_matches(patch.range) and isinstance(edit, compat.Wrap | compat.Splice)
        if is_public(edit.target) and "<locals>" not in edit.target
    }
)


def owner_and_name(target):
    module, _, path = target.partition(":")
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, importlib.import_module(module)), name


def text(value):
    return re.sub("0x[0-9a-f]+", "", str(value))


def named(function):
    parameters = inspect.signature(function).parameters.values()
    return [text(p) for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def code_of(owner, name):
    function = getattr(owner, name)
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return parameters, code.co_argcount, text(function.__defaults__), text(function.__kwdefaults__)


def labels(owner, name):
    return [getattr(getattr(owner, name), label) for label in ("__name__", "__doc__")]


def copies(owner, name):
    function = getattr(owner, name)
    return [made is function for made in (copy.deepcopy(function), pickle.loads(pickle.dumps(function)))]


def refuses_unknown(function):
    try:
        function(unknown=1)
    except TypeError:
        return True
    return False


def mocked(owner, name):
    before = getattr(owner, name)
    with mock.patch.object(owner, name, autospec=True):
        refuses = refuses_unknown(getattr(owner, name))
    return refuses, getattr(owner, name) is before


class Sized:
    def __init__(self, size=0, *, unit="rows"):
        self.size = size, unit


def subclass(owner, bases):
    return type("Subclass", tuple(owner if base is None else base for base in bases), {})


def of_subclass(owner, name, bases):
    made = subclass(owner, bases)
    return (
        text(inspect.signature(made)),
        named(getattr(made, name)),
        inspect.getfullargspec(made.__init__).args,
    )


VIEWS = {
    "signature": lambda owner, name: named(getattr(owner, name)),
    "signature of the class": lambda owner, name: text(inspect.signature(owner)),
    "argument spec": lambda owner, name: text(inspect.getfullargspec(getattr(owner, name)).args),
    "defaults": lambda owner, name: text(inspect.getfullargspec(getattr(owner, name)).defaults),
    "code": code_of,
    "labels": labels,
    "copies": copies,
    "mock": mocked,
    "subclass": functools.partial(of_subclass, bases=[None]),
    "first base": functools.partial(of_subclass, bases=[None, Sized]),
    "last base": functools.partial(of_subclass, bases=[Sized, None]),
}

# Python refuses a call without a required parameter, so code that takes `pid` for `error_pid` must differ.
MUST_DIFFER = {("torch.multiprocessing.spawn:ProcessException.__init__", "code")}


def look(job):
    target, view = job
    return VIEWS[view](*owner_and_name(target))


@pytest.mark.parametrize("view", VIEWS)
def test_a_public_name_looks_as_on_stock_torch(view, comparison):
    """There are few enough names to try them all. Stock torch itself lacks some views of some."""
    changed = {}
    for target in PUBLIC:
        stock, patched = (side.run(look, (target, view)) for side in (comparison.stock, comparison.patched))
        if stock.finished and patched.values != stock.values and (target, view) not in MUST_DIFFER:
            changed[target] = patched.error or patched.values, stock.values
    assert changed == {}


SETTINGS = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "ExponentialLR": {"gamma": 0.5, "last_epoch": -1},
    "LinearLR": {"start_factor": 0.5, "end_factor": 0.9, "total_iters": 2},
    "CosineAnnealingLR": {"T_max": 3, "eta_min": 0.1},
    "OneCycleLR": {"max_lr": 2.0, "total_steps": 9},
    "ReduceLROnPlateau": {"mode": "max", "factor": 0.5, "patience": 0},
}
ACCEPTED = {
    "all": lambda kind: SETTINGS[kind.__name__],
    "signature": lambda kind: inspect.signature(kind).parameters,
    "argument spec": lambda kind: inspect.getfullargspec(kind).args,
    "code": lambda kind: kind.__init__.__code__.co_varnames,
}
COPIES = {
    "none": lambda scheduler: scheduler,
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickle": lambda scheduler: pickle.loads(pickle.dumps(scheduler)),
}
schedules = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(list(SETTINGS)),
        "accepted": st.sampled_from(list(ACCEPTED)),
        "by_position": st.integers(0, 2),
        "extra": st.sampled_from([{}, {}, {}, {"verbose": False}, {"verbos": True}]),
        "is_subclass": st.booleans(),
        "copies": st.lists(st.sampled_from(list(COPIES)), min_size=1, max_size=4),
    }
)


def schedule(job):
    kind = getattr(lr_scheduler, job["kind"])
    accepted = ACCEPTED[job["accepted"]](kind)
    settings = [(name, value) for name, value in SETTINGS[job["kind"]].items() if name in accepted]
    args, kwargs = (
        [value for _, value in settings[: job["by_position"]]],
        dict(settings[job["by_position"] :]),
    )
    if job["is_subclass"] and "pickle" not in job["copies"]:
        kind = subclass(kind, [None])
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0, momentum=0.9)
    scheduler, rates = kind(optimizer, *args, **kwargs, **job["extra"]), []
    for way in job["copies"]:
        scheduler = COPIES[way](scheduler)
        scheduler.step(*[1.0] if job["kind"] == "ReduceLROnPlateau" else [])
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
    return rates, sorted(set(scheduler.state_dict()) - set(job["extra"]))


def plain_schedule(job):
    if "verbos" in job["extra"]:
        raise BadInput("no such argument")
    rates, keys = schedule(job | {"extra": {}})
    return [(rates, sorted(set(keys) - set(job["extra"])))]


@jobs(100)
@given(job=schedules)
def test_schedulers_that_are_built_and_copied(job, comparison):
    comparison.check(job, schedule, plain_schedule, peak=False)
