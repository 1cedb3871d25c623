"""A weight that two FSDP2 groups share is refused where it would train apart, and nowhere else."""

import copy

import pytest
import torch
from support.ranks import rank_device
from support.scenarios import as_tests
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import compat


def sharded(is_frozen=False, has_root=True):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).to(rank_device())
    model[1].weight = model[0].weight.requires_grad_(not is_frozen)
    reference, mesh = copy.deepcopy(model), init_device_mesh(rank_device().type, (2,))
    for module in (model[0], model if has_root else model[1]):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model, reference


def losses(model):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        seen.append(model(torch.ones(5, device=rank_device())).square().sum())
        seen[-1].backward()
        optimizer.step()
    return seen


def refused():
    with pytest.raises(ValueError, match=r"weight.* shared .*fully_shard\(\["):
        losses(sharded()[0])


def tied_again(has_root=True):
    model, reference = sharded(has_root=has_root)
    model[1].weight = model[0].weight
    torch.testing.assert_close(losses(model), losses(reference))


def under_two_roots():
    with pytest.raises(ValueError, match="shared"):
        losses(sharded(has_root=False)[0])
    tied_again(has_root=False)


def frozen_until_it_is_not():
    model, reference = sharded(is_frozen=True)
    torch.testing.assert_close(losses(model), losses(reference))
    with pytest.raises(ValueError, match="shared"):
        losses(model.requires_grad_(True))


def only_evaluated():
    model, reference = sharded()
    x = torch.ones(5, device=rank_device())
    torch.testing.assert_close(model(x), reference(x))


# Later releases refuse the others too.
failures, test_scenario = as_tests(
    [refused, under_two_roots]
    + [tied_again, frozen_until_it_is_not, only_evaluated] * compat.torch_matches("<2.12")
)
