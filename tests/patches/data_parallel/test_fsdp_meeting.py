"""Ranks that are about to gather stale weights tell a slow rank from one that will never come."""

import threading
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


def restart_on_one_store():
    store = dist.distributed_c10d._get_process_group_store(dist.group.WORLD)
    store.set("compat_run", "earlier")
    store.set("compat_meeting/earlier/exited", "")
    dist.barrier()
    model, wanted = stale_model()
    torch.testing.assert_close(model(torch.ones(3)), wanted)
    (answering,) = (thread for thread in threading.enumerate() if thread.name == "compat-meeting")
    assert answering.daemon
    dist.barrier()
    dist.destroy_process_group()
    assert not answering.is_alive()
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())  # for the last barrier


def test_the_keys_of_an_earlier_run_are_passed_over_and_the_thread_ends_with_its_group():
    launch(restart_on_one_store, timeout=60, backend="gloo", preload=["pytest"])
