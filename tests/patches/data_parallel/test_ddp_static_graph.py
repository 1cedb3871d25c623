"""`ddp_dataclass_output` and `ddp_static_no_sync`, against the gradients of one process."""

import contextlib
import copy
import dataclasses
import types

import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    value: object


class Outputs(dict):
    pass


class Model(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.first, self.twice, self.unused, self.pack = (
            nn.Linear(3, 3),
            nn.Linear(3, 3),
            nn.Linear(1, 1),
            pack,
        )

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):  # what static_graph is for
            x = checkpoint(self.twice, x.tanh(), use_reentrant=True)
        return self.pack(x)


def batch(rank, number):
    return torch.linspace(-1, 1 + rank + number, 6, device=rank_device()).view(1, 2, 3)


def compare(
    pack=lambda x: x, unpack=lambda x: x, microbatches=(1, 1, 1), wrap=lambda model: model, bucket=1e-5
):
    whole, world = Model(pack).to(rank_device()), dist.get_world_size()
    model = DistributedDataParallel(copy.deepcopy(whole), static_graph=True, bucket_cap_mb=bucket)
    run = wrap(model)
    for count in microbatches:
        model.zero_grad()
        whole.zero_grad()
        for number in range(count):
            with model.no_sync() if number < count - 1 else contextlib.nullcontext():
                unpack(run(batch(dist.get_rank(), number))).square().sum().backward()
            for rank in range(world):
                (unpack(whole(batch(rank, number))).square().sum() / world).backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])


def healthy_outputs_are_left_alone():
    compare(lambda x: (2 * x, Box(x)), lambda output: output[0])
    assert not outcome("ddp_dataclass_output") and not outcome("ddp_static_no_sync")


def dataclass():
    compare(Box, lambda box: box.value)
    assert outcome("ddp_dataclass_output") and not outcome("ddp_static_no_sync")


def other_containers():
    compare(lambda x: Outputs(logits=[Box(x)]), lambda output: output["logits"][0].value)
    compare(lambda x: types.SimpleNamespace(logits=x), lambda output: output.logits)
    compare(lambda x: torch.distributions.Normal(x, 1.0), lambda output: output.mean)


def the_loss_comes_from_the_hidden_output_alone():
    compare(lambda x: (x.detach(), Box(x)), lambda output: output[1].value)


def a_view_that_the_caller_changes_in_place():
    compare(lambda x: Box((2 * x).view(-1)), lambda box: box.value.div_(2))


def no_sync_from_the_first_step():
    compare(microbatches=(2, 2, 2))
    compare(microbatches=(4, 1, 3))
    assert outcome("ddp_static_no_sync")


def one_backward_for_a_forward_under_no_sync_and_one_outside():
    whole = nn.Linear(3, 3).to(rank_device())
    model = DistributedDataParallel(copy.deepcopy(whole), static_graph=True)
    with model.no_sync():
        first = model(batch(dist.get_rank(), 0))
    (first + model(batch(dist.get_rank(), 1))).sum().backward()
    sum(whole(batch(rank, number)).sum() / 2 for rank in range(2) for number in range(2)).backward()
    torch.testing.assert_close(model.module.weight.grad, whole.weight.grad)
    assert not outcome("ddp_static_no_sync")


def no_sync_with_a_dataclass():
    compare(Box, lambda box: box.value, microbatches=(3, 3, 3))
    assert outcome("ddp_static_no_sync")


def no_sync_after_an_evaluation():
    def evaluated(model):
        with torch.no_grad(), model.no_sync():
            model(batch(0, 0))
        return model

    compare(microbatches=(1, 2, 2), wrap=evaluated)


def compiled():
    compare(Box, lambda box: box.value, (2, 2), lambda model: torch.compile(model, backend="eager"), 25)


failures, test_scenario = as_tests(
    [
        healthy_outputs_are_left_alone,
        dataclass,
        other_containers,
        the_loss_comes_from_the_hidden_output_alone,
        a_view_that_the_caller_changes_in_place,
        no_sync_from_the_first_step,
        one_backward_for_a_forward_under_no_sync_and_one_outside,
        no_sync_with_a_dataclass,
        no_sync_after_an_evaluation,
        compiled,
    ]
)
