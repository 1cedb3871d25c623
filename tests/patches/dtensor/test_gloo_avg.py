"""Both gloo patches. On GPUs the same values come from NCCL, which the patches must leave alone."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support.ranks import rank_device, run_ranks

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.9"), reason="gloo honours the reduction")

HELD = torch.tensor([[[1.0, 8], [3, -2]], [[5, 2], [4, 6]]])
REDUCED = {
    "sum": HELD.sum(0),
    "avg": HELD.mean(0),
    "max": HELD.amax(0),
    "min": HELD.amin(0),
    "product": HELD.prod(0),
}


def c10d_op(name):
    return getattr(dist.ReduceOp, name.upper())


def blocking(x, name):
    dist.reduce_scatter_tensor(output := x.new_zeros(1, 2), x, c10d_op(name))
    return output


def waited_for_twice(x, name):
    work = dist.reduce_scatter_tensor(output := x.new_zeros(1, 2), x, c10d_op(name), async_op=True)
    work.wait()
    work.wait()
    return output


def in_place(x, name):
    dist.reduce_scatter_tensor(output := x.chunk(2)[dist.get_rank()], x, c10d_op(name))
    return output


def from_list(x, name):
    dist.reduce_scatter(output := x.new_zeros(1, 2), list(x.chunk(2)), c10d_op(name))
    return output


def coalesced(x, name):
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(x.new_zeros(1, 2), -x, c10d_op(name))
        dist.reduce_scatter_tensor(output := x.new_zeros(1, 2), x, c10d_op(name))
    return output


def functional_on_columns(x, name):
    return functional.reduce_scatter_tensor(x.T.contiguous(), name, 1, dist.group.WORLD).T + 0


def functional_coalesced(x, name):
    return functional.reduce_scatter_tensor_coalesced([-x, x], name, [0, 0], dist.group.WORLD)[1] + 0


def compiled(x, name):
    torch.compiler.reset()
    return torch.compile(blocking, backend="aot_eager", fullgraph=True)(x, name)


WAYS = [
    blocking,
    waited_for_twice,
    in_place,
    coalesced,
    functional_on_columns,
    functional_coalesced,
    compiled,
]
WAYS += [from_list] * compat.torch_matches(">=2.8")


def every_way():
    compat.apply_all(strict=True)
    held = HELD[dist.get_rank()].to(rank_device())
    results = {way.__name__: {name: way(held.clone(), name).tolist() for name in REDUCED} for way in WAYS}
    blocking(held, "avg")
    results["input afterwards"] = held.tolist()
    with pytest.raises((ValueError, RuntimeError), match=r"needs 6 of that dtype|world_size times"):
        dist.reduce_scatter_tensor(held.new_zeros(3), held, dist.ReduceOp.AVG)
    return results


@pytest.fixture(scope="module")
def results():
    return run_ranks(every_way)


@pytest.mark.parametrize("way", [way.__name__ for way in WAYS])
def test_each_reduction_is_honoured(way, results):
    for rank in range(2):
        assert results[rank][way] == {name: [whole[rank].tolist()] for name, whole in REDUCED.items()}


def test_the_input_is_kept(results):
    assert [result["input afterwards"] for result in results] == HELD.tolist()
