"""Optimizers, schedulers, and whatever a seed decides."""

import functools

import torch
from defaults import public
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data

OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"maximize": True},
    {"foreach": True},
    {"fused": True},
    {"momentum": 0.9},
]
OPTIONS += [{"amsgrad": True}, {"centered": True}, {"line_search_fn": "strong_wolfe"}]
SCHEDULERS = {
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    ),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]
    ),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 4),
}
SCHEDULER_ARGUMENTS = {
    "ConstantLR": (),
    "CosineAnnealingLR": (5,),
    "CosineAnnealingWarmRestarts": (3, 2),
    "CyclicLR": (0.01, 0.1, 3),
    "ExponentialLR": (0.5,),
    "LambdaLR": (lambda step: 1 / (1 + step),),
    "LinearLR": (),
    "MultiStepLR": ([2, 4],),
    "MultiplicativeLR": (lambda step: 0.9,),
    "OneCycleLR": (1.0, 20),
    "PolynomialLR": (),
    "ReduceLROnPlateau": ("min", 0.5, 1),
    "StepLR": (2,),
}
DRAWS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "randint": lambda x: torch.randint_like(x, 100),
    "randperm": lambda x: torch.randperm(x.numel()),
    "multinomial": lambda x: torch.multinomial(x, 3),
    "multinomial with replacement": lambda x: torch.multinomial(x, 3, True),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "bernoulli_": lambda x: x.bernoulli_(0.5),
    "poisson": torch.poisson,
    "geometric_": lambda x: x.geometric_(0.5),
    **{
        name: getattr(torch.Tensor, name)
        for name in ["cauchy_", "exponential_", "log_normal_", "normal_", "uniform_"]
    },
    **{
        name: functools.partial(getattr(nn.functional, name), training=True)
        for name in ["alpha_dropout", "dropout", "dropout1d", "rrelu"]
    },
    "gumbel_softmax": nn.functional.gumbel_softmax,
    **{f"init.{name}": function for name, function in public(nn.init) if name.endswith("_")},
}
LOADERS = {
    "shuffle": lambda: data.DataLoader(range(12), 4, shuffle=True),
    "random_split": lambda: map(list, data.random_split(range(12), [0.5, 0.5])),
    "RandomSampler": lambda: data.RandomSampler(range(12), replacement=True),
    "SubsetRandomSampler": lambda: data.SubsetRandomSampler(range(12)),
    "WeightedRandomSampler": lambda: data.WeightedRandomSampler(range(1, 12), 6),
    "WeightedRandomSampler without replacement": lambda: data.WeightedRandomSampler(range(1, 12), 6, False),
    "DistributedSampler": lambda: data.DistributedSampler(range(12), 2, 0),
}


def trained(kind, options):
    weight = torch.linspace(-1, 1, 6, dtype=torch.float64).view(2, 3).requires_grad_()
    optimizer = kind([weight], lr=0.01, **options)

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 2).pow(4).sum()).backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
    return weight


def scheduler_of(name, optimizer, **options):
    if name in SCHEDULERS:
        return SCHEDULERS[name](optimizer, **options)
    return getattr(lr_scheduler, name)(optimizer, *SCHEDULER_ARGUMENTS[name], **options)


def sgd():
    return torch.optim.SGD([torch.ones(1)], lr=0.1, momentum=0.5)


def rates(name, optimizer, **options):
    scheduler, seen = scheduler_of(name, optimizer, **options), []
    for _ in range(8):
        seen.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        optimizer.step()
        scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    return seen


def resumed_rates(name):
    rates(name, optimizer := sgd())
    return rates(name, optimizer, last_epoch=7)


def drawn(function, dtype):
    """What is drawn next shows how far the generator has moved."""
    return function(torch.ones(4, 24, dtype=dtype)), torch.rand(())


def starting_weights(kind, sizes):
    return [each.detach().flatten()[:8] for each in kind(*sizes).parameters()]


def sample_of(kind):
    arguments = dict.fromkeys(kind.arg_constraints.keys() - {"logits"}, torch.tensor(0.5))
    return kind(**arguments).sample((32,))


def calls():
    for name, kind in public(torch.optim):
        for options in OPTIONS:
            yield f"optimizer {name}: {options}", functools.partial(trained, kind, options)
        yield (
            f"saved settings {name}",
            lambda kind=kind: " ".join(sorted(kind([torch.ones(1, 1)]).param_groups[0])),
        )
    for name in [*SCHEDULERS, *SCHEDULER_ARGUMENTS]:
        yield f"scheduler {name}", functools.partial(rates, name, sgd())
        yield f"scheduler with last_epoch {name}", functools.partial(resumed_rates, name)
        yield (
            f"saved settings {name}",
            lambda name=name: " ".join(sorted(scheduler_of(name, sgd()).state_dict())),
        )
    for name, function in DRAWS.items():
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            yield f"seeded {name}: {dtype}", functools.partial(drawn, function, dtype)
    for name, kind in public(nn):
        for sizes in ((4,), (4, 4), (4, 4, 2)) if isinstance(kind, type) else ():
            yield f"seeded nn.{name}: {sizes}", functools.partial(starting_weights, kind, sizes)
    for name, kind in public(torch.distributions):
        yield f"seeded distributions.{name}", functools.partial(sample_of, kind)
    for name, make in LOADERS.items():
        yield f"seeded data.{name}", lambda make=make: list(make())
