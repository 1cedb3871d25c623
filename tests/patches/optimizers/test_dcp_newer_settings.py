"""A distributed checkpoint that has only the settings of torch 2.6."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict

import compat

pytestmark = pytest.mark.filterwarnings("ignore")


def state(steps):
    optimizer = torch.optim.AdamW([torch.ones(1)])
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.optim.swa_utils.SWALR(optimizer, 0.1)]
    schedulers[0].last_epoch = steps
    saved = [{k: v for k, v in each.state_dict().items() if not callable(v)} for each in schedulers]
    others = {"LBFGS": torch.optim.LBFGS([torch.ones(1)]).state_dict(), "mine": {"maximize": 1}}
    return {"AdamW": optimizer.state_dict(), "steps": saved[0], "SWA": saved[1], **others}


def save_without(is_dropped, folder):
    flat, _ = flatten_state_dict(state(5))
    dcp.save({key: value for key, value in flat.items() if not is_dropped(key)}, checkpoint_id=folder)


def test_newer_settings_stay_as_they_were_built(tmp_path):
    compat.apply_all()
    save_without(
        lambda key: key.endswith(
            ("decoupled_weight_decay", "_is_initial", "_anneal_strategy", "LBFGS.param_groups.0.maximize")
        ),
        tmp_path,
    )
    dcp.load(loaded := state(0), checkpoint_id=tmp_path)
    assert loaded == state(5)


@pytest.mark.parametrize("lost", ["AdamW.param_groups.0.weight_decay", "mine.maximize"])
def test_any_other_missing_key_raises(lost, tmp_path):
    compat.apply_all()
    save_without(lost.__eq__, tmp_path)
    with pytest.raises(dcp.CheckpointException, match=f"Missing key.*{lost}"):
        dcp.load(state(0), checkpoint_id=tmp_path)
