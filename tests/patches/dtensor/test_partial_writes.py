"""Writes, casts and one-rank calls on `Partial` DTensors, against whole tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device, run_ranks
from support.scenarios import as_tests
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import compat

PARTS = torch.tensor([[1.5, -1.0, 0.0, 2.5], [-1.5, 2.5, 0.0, 0.75]])
WHOLE = {"sum": PARTS.sum(0), "avg": PARTS.mean(0), "max": PARTS.amax(0)}
FACTORS = torch.tensor([2.0, -4.0, 1.0, 0.5])
WRITES = {
    "mul_": lambda x, other: x.mul_(-2),
    "div_": lambda x, other: x.div_(other),
    "add_": lambda x, other: x.add_(1),
    "another add_": lambda x, other: x.add_(5, alpha=2),
    "sub_": lambda x, other: x.sub_(other),
    "clamp_": lambda x, other: x.clamp_(min=1),
    "fill_": lambda x, other: x.fill_(3),
    "through a view": lambda x, other: x.view(2, 2).pow_(2),
    "foreach mul_": lambda x, other: torch._foreach_mul_([other, x], 3),
    "foreach add_": lambda x, other: torch._foreach_add_([other, x], 3),
}
if compat.torch_matches(">=2.9"):  # before, torch refuses it for all but a sum
    WRITES["copy_"] = lambda x, other: x.copy_(other)


@functools.cache
def mesh():
    return init_device_mesh(rank_device().type, (2,))


def placed(placement, local=None):
    local = PARTS[dist.get_rank()] if local is None else local
    return DTensor.from_local(local.to(rank_device(), copy=True), mesh(), [placement])


def assert_holds(tensor, expected, label=""):
    torch.testing.assert_close(tensor.full_tensor().cpu(), expected, msg=lambda text: f"{label}: {text}")


def writes_are_right_or_refused():
    for reduction, whole in WHOLE.items():
        for name, write in WRITES.items():
            x, expected = placed(Partial(reduction)), whole.clone()
            write(expected, FACTORS.clone())
            try:
                write(x, placed(Replicate(), FACTORS))
            except RuntimeError:
                assert compat.torch_matches(">=2.10") and name != "fill_", name
            else:
                assert_holds(x, expected, f"{name} on {reduction}")


def integers_are_filled_once():
    assert_holds(placed(Partial(), torch.zeros(2, dtype=torch.long)).fill_(3), torch.tensor([3, 3]))


def casts_and_truth_see_the_whole():
    for op in (torch.Tensor.long, torch.Tensor.bool, lambda x: x[:1].any(), lambda x: x[:2].all()):
        for reduction, whole in WHOLE.items():
            assert_holds(op(placed(Partial(reduction))), op(whole), reduction)


def truth_values_over_shards():
    assert_holds((placed(Shard(0)) > -1.25).all(), torch.tensor(False))
    assert_holds((placed(Shard(0)) > 0).any().long(), torch.tensor(1))


def a_norm_keeps_its_value_or_refuses_a_sign():
    def norm():
        return torch.linalg.vector_norm(placed(Shard(0)))

    if compat.torch_matches("<2.10"):
        assert_holds(norm().clamp_(max=1.0), torch.tensor(1.0))
        assert_holds(norm().add_(1), PARTS.norm() + 1)
    if compat.torch_matches("<2.11"):
        assert_holds(norm().mul_(2), PARTS.norm() * 2)
        with pytest.raises(RuntimeError, match="its sign would be lost"):
            norm().mul_(-2)
    assert_holds(norm() * -2, PARTS.norm() * -2)


def with_gradient(placement):
    parameter = torch.nn.Parameter(
        placed(Replicate(), FACTORS) if placement.is_partial() else placed(placement)
    )
    parameter.grad = placed(placement)
    return parameter


def a_partial_gradient_is_clipped():
    parameter = with_gradient(Partial())
    clip_grad_norm_([parameter], 1.0)
    assert_holds(parameter.grad, WHOLE["sum"] / WHOLE["sum"].norm())


def a_norm_that_has_clipped_is_whole():
    parameter = with_gradient(Shard(0))
    norm = get_total_norm([parameter.grad])
    clip_grads_with_norm_(iter([parameter]), 1.0, norm)
    assert norm.item() == pytest.approx(PARTS.norm().item())
    assert_holds(parameter.grad, PARTS.flatten() / PARTS.norm())


def a_compiled_share_is_right():
    add = torch.compile(lambda x: (x + 3, x.long()), backend="aot_eager", fullgraph=True)
    for result, expected in zip(add(placed(Partial())), (WHOLE["sum"] + 3, WHOLE["sum"].long()), strict=True):
        assert_holds(result, expected)


failures, test_scenario = as_tests(
    [
        writes_are_right_or_refused,
        integers_are_filled_once,
        casts_and_truth_see_the_whole,
        truth_values_over_shards,
        a_norm_keeps_its_value_or_refuses_a_sign,
        a_partial_gradient_is_clipped,
        a_norm_that_has_clipped_is_whole,
        a_compiled_share_is_right,
    ]
)

LOGGED = {
    "a part": lambda: placed(Partial()).sum().item(),
    "a running total": lambda: sum([placed(Partial()), placed(Partial())]),
    "a total norm": lambda: get_total_norm([placed(Shard(0))]),
    "a scaled norm": lambda: torch.linalg.vector_norm(placed(Shard(0))) * 0.5,
    "the mean of a maximum": lambda: placed(Shard(0)).max().mean(),
    "a flag as a number": lambda: placed(Shard(0)).isnan().any().float(),
    "another precision": lambda: placed(Partial()).double(),
}
if compat.torch_matches("==2.10.*"):  # its cache is in C++, where we cannot look at the factor's sign
    del LOGGED["a scaled norm"]


def collectives_before_and_after():
    def count(call):
        with CommDebugMode() as mode:
            call()
        return mode.get_total_counts()

    mesh()
    stock = {name: count(call) for name, call in LOGGED.items()}
    compat.apply_all()
    return stock, {name: count(call) for name, call in LOGGED.items()}


def test_what_one_rank_may_log_gets_no_collective():
    stock, patched = run_ranks(collectives_before_and_after)[0]
    assert 0 in stock.values()
    assert not [name for name in stock if patched[name] > stock[name]]


def write_on_a_grid():
    compat.apply_all()
    grid = init_device_mesh(rank_device().type, (2, 2))
    local = torch.tensor([dist.get_rank() - 1.0], device=rank_device())
    results = []
    for placements in ([Partial(), Partial()], [Shard(0), Partial()]):
        x = DTensor.from_local(local.clone(), grid, placements)
        results.append([x.relu_().full_tensor().tolist(), (x + 4).full_tensor().tolist()])
    return results


@pytest.mark.skipif(compat.torch_matches(">=2.10"), reason="torch refuses the write")
def test_a_mesh_of_two_axes():
    assert run_ranks(write_on_a_grid, world=4) == [[[[2], [6]], [[0, 3], [4, 7]]]] * 4
