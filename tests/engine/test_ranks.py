import pytest
import torch.distributed as dist
from support.ranks import run_ranks

import compat


def agree_then_disagree():
    compat.apply_all()
    compat.check_ranks()
    if dist.get_rank() == 1:
        compat.apply("min_cut", chunk_tokens=256)
        compat.revert("fake_tensor")
    with pytest.raises(compat.PatchError) as raised:
        compat.check_ranks()
    return str(raised.value)


def test_every_rank_learns_which_rank_differs_and_how():
    first, second = run_ranks(agree_then_disagree)
    assert first == second
    _, missing, other_options = first.splitlines()
    assert missing == "fake_tensor: off on rank 1, but on on rank 0"
    assert "chunk_tokens=256" in other_options.partition("on rank 1")[0]


def test_needs_a_process_group():
    with pytest.raises(compat.PatchError, match="init_process_group"):
        compat.check_ranks()
