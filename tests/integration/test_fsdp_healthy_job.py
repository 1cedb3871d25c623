"""A job that meets none of the faults trains bit for bit as it does on stock torch."""

import pytest
import torch.distributed.checkpoint as dcp
from fsdp_job import sharded_llama, train_step
from support.ranks import rank_device, run_ranks, two_ranks_or_the_only_gpu
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import compat

pytest.importorskip("transformers")


def switch(patched):
    compat.revert_all()
    if patched:
        compat.apply_all(strict=True)
    elif rank_device().type == "cpu":
        compat.apply("gloo_avg")  # where it is selected, no FSDP2 job on gloo is healthy without it


def save_and_resume(folder, patched_before, patched_after):
    switch(patched_before)
    job = sharded_llama(rank_device())
    losses = [train_step(*job, seed) for seed in range(3)]
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*job), strict=True)), checkpoint_id=folder)

    switch(patched_after)
    job = sharded_llama(rank_device())
    state = dict(zip(("model", "optimizer"), get_state_dict(*job), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*job, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return losses + [train_step(*job, seed) for seed in range(3, 6)]


def every_run(folder):
    switch(patched=False)
    job = sharded_llama(rank_device())
    uninterrupted = [train_step(*job, seed) for seed in range(6)]
    return uninterrupted, {
        (before, after): save_and_resume(folder / f"{before}-{after}", before, after)
        for before in (False, True)
        for after in (False, True)
    }


@pytest.mark.cuda_critical
@pytest.mark.every_release
def test_losses_are_bit_identical_whichever_side_of_the_save_is_patched(tmp_path):
    for uninterrupted, resumed in run_ranks(every_run, tmp_path, world=two_ranks_or_the_only_gpu()):
        assert uninterrupted[-1] < uninterrupted[0]
        assert resumed == dict.fromkeys(resumed, uninterrupted)
