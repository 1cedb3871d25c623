"""`TypeError: __init__() got an unexpected keyword argument 'verbose'`, and the like.

Each of these constructors lost an argument that did nothing, or whose work another argument does. We accept
it again. A call that does not pass it reaches torch as it is.

- A scheduler keeps `verbose` as `self.verbose`, which is false unless it was passed. As in 2.6, it prints
  nothing. That also mends `LRScheduler.__init__() takes from 2 to 3 positional arguments but 4 were given`
  and `'StepLR' object has no attribute 'verbose'`, for any scheduler. State dicts and pickles of schedulers
  load with the patch on or off.
- A `Sampler` raises `object.__init__() takes exactly one argument (the instance to initialize)` for
  `data_source`. We leave it unused, as it was. If the class has another base with a constructor, that gets
  the arguments, as on stock torch.
- The `pid` of a `ProcessException` becomes `error_pid`.
- `use_cuda` becomes `use_device="cuda"` for `torch.autograd.profiler`. For `torch.profiler` it has no effect,
  as in the releases that took it.
"""

import dataclasses
from typing import Any

import torch
from torch.utils.data import Sampler

from compat._engine.declaration import Patch, Probe, Provide, Wrap
from compat.patches.old_names._old_arguments import Function, OldArgument

_SCHEDULERS = "torch.optim.lr_scheduler"
_POSITION_OF_VERBOSE = {
    "LRScheduler": 3,
    "ConstantLR": 5,
    "CosineAnnealingLR": 5,
    "CosineAnnealingWarmRestarts": 6,
    "CyclicLR": 14,
    "ExponentialLR": 4,
    "LambdaLR": 4,
    "LinearLR": 6,
    "MultiStepLR": 5,
    "MultiplicativeLR": 4,
    "OneCycleLR": 15,
    "PolynomialLR": 5,
    "ReduceLROnPlateau": 10,
    "SequentialLR": 5,
    "StepLR": 5,
}


def _keep_verbose(verbose: Any, original: Function, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    """Torch 2.6 printed nothing for it, but subclasses read it, as early as the constructor's first step."""
    scheduler.verbose = False if verbose == "deprecated" else verbose
    original(scheduler, *args, **kwargs)


def _not_verbose() -> bool:
    return False


def _use_device(use_cuda: bool, original: Function, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **(kwargs | {"use_device": "cuda"} if use_cuda else kwargs))


def _as_error_pid(pid: int, original: Function, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs, error_pid=pid)


@dataclasses.dataclass(frozen=True)
class _OfSampler(OldArgument):
    def __call__(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        kind: Any = type(args[0])
        if kind.__new__ is not object.__new__ and kind.__init__ is Sampler.__init__:
            return None  # the arguments were for `__new__`, as those of a tuple are
        return super().__call__(original, *args, **kwargs)


_VERBOSE = OldArgument("verbose", "the learning-rate schedulers", _keep_verbose)


def _probe() -> list[Any]:
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, verbose=True)  # type: ignore[call-arg]
    scheduler.step(1.0)
    scheduler.step(2.0)
    Sampler(data_source=[])
    with torch.autograd.profiler.profile(use_cuda=False) as profiler:
        torch.ones(1).sin()
    return [scheduler.get_last_lr(), "aten::sin" in [event.name for event in profiler.function_events]]


PATCH = Patch(
    name="removed_arguments",
    summary="Schedulers refuse verbose, Sampler refuses data_source, and profilers refuse use_cuda",
    range=">=2.7",
    edits=(
        *(
            Wrap(
                f"{_SCHEDULERS}:{name}.__init__",
                dataclasses.replace(_VERBOSE, position=position),
                same_parameters=True,
            )
            for name, position in _POSITION_OF_VERBOSE.items()
        ),
        Provide(f"{_SCHEDULERS}:LRScheduler.verbose", _not_verbose),
        Wrap(
            "torch.utils.data:Sampler.__init__",
            _OfSampler("data_source", "Sampler", position=1),
            range=">=2.10",
        ),
        Wrap(
            "torch.multiprocessing.spawn:ProcessException.__init__",
            OldArgument("pid", "ProcessException", _as_error_pid),
            range=">=2.10",
        ),
        Wrap(
            "torch.autograd.profiler:profile.__init__",
            OldArgument("use_cuda", "torch.autograd.profiler.profile", _use_device),
            same_parameters=True,
            range=">=2.14",
        ),
        # Here it never reached the choice of activities.
        Wrap(
            "torch.profiler:profile.__init__",
            OldArgument("use_cuda", "torch.profiler.profile"),
            same_parameters=True,
            range=">=2.14",
        ),
    ),
    probe=Probe(_probe, [[0.1], True]),
)
