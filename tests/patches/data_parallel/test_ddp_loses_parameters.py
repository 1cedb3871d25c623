"""Parameters that change after the DDP wrap, against the gradients of one process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device, run_ranks
from support.scenarios import as_tests, outcome
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import compat

NAME = "ddp_loses_parameters"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.frozen = nn.ModuleList(nn.Linear(3, 3) for _ in range(2)).requires_grad_(False)

    def forward(self, x, uses=(0, 1), call=lambda layer, x: layer(x)):
        x = self.first(x.to(self.first.weight))
        for index in uses:
            x = call(self.frozen[index], x.tanh())
        return self.last(x).square().sum()


def wrapped(**options):
    return DistributedDataParallel(Model().to(rank_device()), **options)


def step(model, microbatches=({},), tolerance=1e-5):
    """Each microbatch has arguments, or a function from the rank to them."""
    reference = copy.deepcopy(model.module)
    for each in (model, reference):
        each.zero_grad()
    for number, given in enumerate(microbatches, 1):
        for rank in range(2):
            x, arguments = torch.full((2, 3), rank + number / 2), given(rank) if callable(given) else given
            (reference(x, **arguments) / 2).backward()
            if rank == dist.get_rank():
                with model.no_sync() if number < len(microbatches) else contextlib.nullcontext():
                    model(x, **arguments).backward()
    got, want = ([each.grad for each in module.parameters()] for module in (model, reference))
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


CHANGES = {
    "unfrozen": lambda m: m.requires_grad_(True),
    "moved and back": lambda m: m.double().float(),
    "one layer moved": lambda m: m.last.double().float(),
    "moved for good": lambda m: m.double(),
    "assigned": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "new layer": lambda m: setattr(m, "last", nn.Sequential(m.last, nn.Linear(3, 3).to(rank_device()))),
    "moved and unfrozen": lambda m: m.requires_grad_(True).double().float(),
}
OPTIONS = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}, {"static_graph": True}]


def every_change():
    for name, change in CHANGES.items():
        for options in OPTIONS:
            step(model := wrapped(**options))
            change(model.module)
            try:
                for microbatches in (1, 2, 1):
                    step(model, [{}] * microbatches)
            except Exception as error:
                raise AssertionError(f"{name}, {options}") from error
    assert "after the DDP wrap" in outcome(NAME)


def frozen_again_and_used_unevenly():
    model = wrapped()
    model.requires_grad_(True)
    step(model, [lambda rank: {"uses": [rank]}])
    step(model, [lambda rank: {"uses": [0] * rank}])
    step(model, [{"uses": []}])
    model.module.frozen.requires_grad_(False)
    step(model)
    model.requires_grad_(True)
    step(model, [{}, {"uses": []}])


def under_reentrant_checkpoints():
    model = wrapped()
    model.requires_grad_(True)
    step(model, [{"uses": [0, 1, 0], "call": functools.partial(checkpoint, use_reentrant=True)}])


def with_compression():
    model = wrapped()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    model.requires_grad_(True).double().float()
    step(model, tolerance=1e-2)


def unfrozen_by_the_forward():
    model = wrapped()
    model.module.register_forward_pre_hook(lambda module, _: module.requires_grad_(True) and None)
    for _ in range(2):
        step(model)
        model.module.frozen.requires_grad_(False)


def assert_same_on_both_ranks(model):
    gradients = torch.cat([each.grad.flatten() for each in model.parameters()])
    dist.all_reduce(total := gradients.clone())
    torch.testing.assert_close(gradients, total / 2)


class Probed(Model):
    def forward(self, x):
        return super().forward(x, uses=()), self.frozen[1](self.frozen[0](x)).sum()


def two_backwards_or_two_forwards():
    model = DistributedDataParallel(Probed().to(rank_device())).requires_grad_(True)
    x = torch.full((2, 3), dist.get_rank() + 1.0, device=rank_device())
    for _ in range(2):
        for loss in model(x):
            loss.backward()
        assert_same_on_both_ranks(model)
    first = sum(model(x))
    with model.no_sync():
        second = sum(model(2 * x))
    (first + second).backward()
    assert_same_on_both_ranks(model)


def a_weight_is_tied_after_the_wrap():
    step(model := wrapped(find_unused_parameters=True))
    model.module.first.weight = model.module.last.weight
    step(model)


def healthy_jobs_are_left_alone():
    model = wrapped()
    model.module.frozen.requires_grad_(dist.get_rank() == 0)
    step(model, [{"uses": []}])
    module = Model().to(rank_device())
    module._ddp_params_and_buffers_to_ignore = ["frozen.0.bias"]
    model = DistributedDataParallel(module)
    module.frozen[0].bias.requires_grad_(True)
    for _ in range(2):
        model(torch.full((1, 3), dist.get_rank())).backward()
    dist.all_reduce(total := module.frozen[0].bias.grad.clone())
    assert not torch.allclose(total / 2, module.frozen[0].bias.grad)
    if dist.get_rank() == 0:
        model.double()(torch.ones(1, 3))
    assert not outcome(NAME)


failures, test_scenario = as_tests(
    [
        every_change,
        frozen_again_and_used_unevenly,
        under_reentrant_checkpoints,
        with_compression,
        unfrozen_by_the_forward,
        two_backwards_or_two_forwards,
        a_weight_is_tied_after_the_wrap,
        healthy_jobs_are_left_alone,
    ]
)


def refused(cause, is_trained=True):
    compat.apply_all()
    torch.manual_seed(dist.get_rank())
    model, arguments = wrapped(), {}
    if cause == "other values":
        CHANGES["new layer"](model.module)
    elif cause == "communication hook":
        model.register_comm_hook(None, debugging_hooks.noop_hook)
        model.requires_grad_(True)
    else:
        model.requires_grad_(True)
        arguments["uses"] = [0] * dist.get_rank()
    optimizer = torch.optim.SGD((model if is_trained else model.module.first).parameters())
    for _ in range(3):
        model(torch.ones(1, 3), **arguments).backward()
        optimizer.step()
    return outcome(NAME)


@pytest.mark.parametrize("cause", ["other values", "communication hook", "got no gradient"])
def test_what_cannot_be_mended_raises(cause):
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=f"compat: .*{cause}"):
        run_ranks(refused, cause, timeout=60)


@pytest.mark.parametrize("cause", ["communication hook", "got no gradient"])
def test_it_only_warns_if_no_optimizer_holds_the_parameter(cause):
    assert cause in run_ranks(refused, cause, False, timeout=60)[1]
