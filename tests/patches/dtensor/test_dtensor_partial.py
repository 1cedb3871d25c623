"""`dtensor_partial` and `dtensor_norm_item`, against the same ops on whole tensors."""

import pytest
import torch
import torch._dynamo.testing
import torch.distributed as dist
from support.ranks import rank_device, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

import compat

pytestmark = pytest.mark.skipif(compat.torch_matches(">=2.11"), reason="torch has the fixes")

PARTS = torch.tensor([[3.0, -1.0], [-2.0, 5.0]])
OPS = {
    "norm": torch.linalg.vector_norm,
    "infinity norm": lambda x: torch.linalg.vector_norm(x, float("inf")),
    "foreach norm": lambda x: torch._foreach_norm([x])[0],
    "max": torch.max,
    "min": torch.min,
    "sum": torch.sum,
    "add a scalar": lambda x: x + 1,
    "add to a scalar": lambda x: 1 + x,
    "foreach add": lambda x: torch._foreach_add([x], 1)[0],
    "add another scalar": lambda x: x + 5,
    "foreach add of another scalar": lambda x: torch._foreach_add([x], 5)[0],
    "add to itself": lambda x: x + x,
    "negative factor": lambda x: x * -2,
    "another factor": lambda x: x * 3,
    "two powers": lambda x: x**2 + x**3,
}


def mesh():
    return init_device_mesh(rank_device().type, (2,))


def placed(placement):
    return DTensor.from_local(PARTS[dist.get_rank()].to(rank_device(), copy=True), mesh(), [placement])


OPERANDS = {
    "sum": (lambda: placed(Partial()), PARTS.sum(0)),
    "max": (lambda: placed(Partial("max")), PARTS.amax(0)),
    "norm": (lambda: torch.linalg.vector_norm(placed(Shard(0))), PARTS.norm()),
}


def loss(x):
    return (x + 1).square().sum()


def gradient(function):
    local = PARTS[dist.get_rank()].to(rank_device(), copy=True).requires_grad_()
    function(DTensor.from_local(local, mesh(), [Partial()])).full_tensor().backward()
    return local.grad.cpu()


def clip(function):
    parameter = torch.nn.Parameter(placed(Shard(0)))
    parameter.grad = placed(Shard(0))
    return function([parameter], 1.0).item(), parameter.grad.full_tensor().cpu()


def everything():
    results = {"stock": (placed(Partial()) + 1).full_tensor().cpu()}  # also fills DTensor's cache
    compat.apply_all(strict=True)
    for kind, (build, _) in OPERANDS.items():
        results[kind] = {name: op(build()).full_tensor().cpu() for name, op in OPS.items()}
    total = placed(Partial())
    results["linear"] = [
        x.placements[0].is_partial() for x in (total + total, total.sum(), total.add_(total))
    ]
    results["gradients"] = [
        gradient(loss),
        gradient(torch.compile(loss, backend="aot_eager", fullgraph=True)),
    ]
    results["clip"] = clip(torch.nn.utils.clip_grad_norm_)
    return results


@pytest.fixture(scope="module")
def results():
    return run_ranks(everything)[0]


@pytest.mark.parametrize("kind", OPERANDS)
def test_values(kind, results):
    assert results["stock"].tolist() != (PARTS.sum(0) + 1).tolist()
    torch.testing.assert_close(results[kind], {name: op(OPERANDS[kind][1]) for name, op in OPS.items()})


def test_linear_ops_still_put_off_the_reduction(results):
    assert results["linear"] == [True] * 3


def test_gradients(results):
    whole = PARTS.sum(0).requires_grad_()
    loss(whole).backward()
    torch.testing.assert_close(results["gradients"], [whole.grad] * 2)


def test_clipping_returns_the_whole_norm(results):
    torch.testing.assert_close(
        results["clip"], (PARTS.norm().item(), PARTS.flatten() / PARTS.norm()), rtol=1e-5, atol=0
    )


@pytest.mark.skipif(compat.torch_matches(">=2.10"), reason="torch has the fix")
def test_the_norm_of_plain_tensors_compiles_as_in_stock(device):
    def graphs_and_norm():
        torch.compiler.reset()
        counter = torch._dynamo.testing.CompileCounter()
        norm = torch.compile(lambda x: torch.nn.utils.get_total_norm([x, x]), backend=counter)
        return float(norm(torch.ones(2, device=device))), counter.frame_count

    stock = graphs_and_norm()
    compat.apply("dtensor_norm_item", strict=True)
    assert graphs_and_norm() == stock


def embed_before_and_after_applying():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    device = rank_device()
    model, ids = torch.nn.Embedding(8, 4).to(device), torch.arange(8, device=device)[None]
    results = [model(ids).tolist()]
    parallelize_module(model, init_device_mesh(device.type, (2,)), RowwiseParallel(input_layouts=Replicate()))
    for switch in (int, compat.apply_all, compat.revert_all, compat.apply_all):
        switch()
        with torch.set_grad_enabled(switch is not int):
            results.append((model(ids) + 0).tolist())
    return results


def test_a_sharded_embedding_goes_on_working_when_the_patch_comes_late():
    for whole, *sharded in run_ranks(embed_before_and_after_applying):
        assert sharded == [whole] * 4


def add_a_scalar_before_during_and_after():
    def add():
        return (placed(Partial()) + 1).full_tensor().tolist()

    before = add()
    with compat.applied("dtensor_partial", strict=True):
        during = add()
    return before, during, add()


def test_reverting_leaves_none_of_our_placements_in_dtensors_cache():
    before, during, after = run_ranks(add_a_scalar_before_during_and_after)[0]
    assert after == before != during
