"""FSDP2 and DDP jobs that meet none of the faults train bit for bit as they do on stock torch."""

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp_job import sharded_llama, train_step
from healthy_jobs import Job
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


class ShardedLlama:
    def __init__(self):
        self.job = sharded_llama(rank_device())

    def step(self, seed):
        return train_step(*self.job, seed)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(*self.job), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.job, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Replicated(Job):
    def __init__(self):
        super().__init__(rank_device(), ddp=True)

    def step(self, seed):
        return super().step(2 * seed + dist.get_rank())


def save_and_resume(build, folder, patched_before, patched_after):
    switch(patched_before)
    job = build()
    losses = [job.step(seed) for seed in range(3)]
    dcp.save({"job": job}, checkpoint_id=folder)

    switch(patched_after)
    job = build()
    dcp.load({"job": job}, checkpoint_id=folder)
    losses += [job.step(seed) for seed in range(3, 6)]
    assert [name for name, entry in compat.status().items() if entry.mattered and name != "gloo_avg"] == []
    return losses


def every_run(build, folder):
    switch(patched=False)
    job = build()
    uninterrupted = [job.step(seed) for seed in range(6)]
    return uninterrupted, {
        (before, after): save_and_resume(build, folder / f"{before}-{after}", before, after)
        for before in (False, True)
        for after in (False, True)
    }


def every_job(folder):
    return [every_run(build, folder / build.__name__) for build in (ShardedLlama, Replicated)]


@pytest.mark.cuda_critical
@pytest.mark.every_release
def test_losses_are_bit_identical_whichever_side_of_the_save_is_patched(tmp_path):
    for jobs in run_ranks(every_job, tmp_path, world=two_ranks_or_the_only_gpu()):
        for uninterrupted, resumed in jobs:
            assert uninterrupted[-1] < uninterrupted[0]
            assert resumed == dict.fromkeys(resumed, uninterrupted)
