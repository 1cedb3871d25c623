"""Ranks that are about to gather stale weights tell a slow rank from one that will never come."""

import time

import pytest
import torch
import torch.distributed as dist
from local_ranks import launch
from torch import nn

import compat
from compat.patches.data_parallel._fsdp_probe import shard


@torch.no_grad()
def stale_model():
    """Returns the model, and what it must give for an input of ones."""
    compat.apply_all()
    model = shard(nn.Linear(3, 3, bias=False))
    weight = model.weight
    before = model(torch.ones(3))
    weight.mul_(2)
    return model, 2 * before


def a_slow_rank_that_has_had_more_messages():
    model, wanted = stale_model()
    if dist.get_rank() == 0:
        for peer in (1, 2):
            dist.recv(torch.ones(1), peer)
        time.sleep(3)
    else:
        dist.send(torch.ones(1), 0)
    torch.testing.assert_close(model(torch.ones(3)), wanted)


def test_messages_are_no_sign_that_a_rank_has_gone_on():
    launch(a_slow_rank_that_has_had_more_messages, world=3, timeout=120, backend="gloo", preload=["pytest"])


def one_rank_exits():
    model, _ = stale_model()
    if dist.get_rank() == 1:
        raise SystemExit
    with pytest.raises(RuntimeError, match="other ranks have not come"):
        model(torch.ones(3))
    raise SystemExit(3)


def test_a_rank_that_has_exited_is_not_waited_for():
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="exit code 3"):
        launch(one_rank_exits, timeout=120, backend="gloo", preload=["pytest"])
