"""Means, losses and gradients on DTensors and through functional collectives, against whole tensors."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import compat

BEFORE_2_11 = compat.torch_matches("<2.11")


@functools.cache
def mesh():
    return init_device_mesh(rank_device().type, (2,))


def spread(tensor, placement):
    return distribute_tensor(tensor.detach(), mesh(), [placement]).requires_grad_(tensor.requires_grad)


def on_device(values):
    return torch.as_tensor(values, device=rank_device())


def logits(*shape):
    return on_device(torch.randn(shape)).requires_grad_()


def sharded_result(function, *placed):
    first, *others = (spread(*pair) for pair in placed)
    value = function(first, *others).full_tensor()
    value.sum().backward()
    return value, first.grad.full_tensor()


def compare(function, *placed, wrap=lambda function: function):
    """Each of `placed` is a tensor and its placement. The first gets a gradient."""
    first, *others = (tensor for tensor, _ in placed)
    expected = function(first, *others)
    (gradient,) = torch.autograd.grad(expected.sum(), first)
    torch.testing.assert_close(sharded_result(wrap(function), *placed), (expected, gradient), equal_nan=True)


def assert_same_bits_without(patch, run):
    patched = run()
    compat.revert(patch)
    stock = run()
    compat.apply(patch)
    torch.testing.assert_close(patched, stock, rtol=0, atol=0)
    assert not outcome(patch)


def uneven_means():
    for rows in (1, 3):
        for mean in (torch.mean, lambda x: x.mean(0), lambda x: x.mean(1), lambda x: x.mean((0, 1), True)):
            compare(mean, (logits(rows, 2), Shard(0)))
    assert bool(outcome("dtensor_mean")) == compat.torch_matches("<2.10")


def uneven_means_compiled():
    for rows in (1, 3):
        torch.compiler.reset()  # stock 2.6 cannot trace a DTensor's mean over a dynamic size
        compare(lambda x: x.mean(0), (logits(rows, 2), Shard(0)), wrap=compiled)


def one_rank_takes_an_uneven_mean_alone():
    rows = spread(on_device([1.0, 3.0, 8.0]), Shard(0))
    if dist.get_rank() == 0 and compat.torch_matches("<2.10"):  # later releases gather it themselves
        assert rows.mean().item() == pytest.approx((1 + 3) / 3 * 2)
    assert rows.sum().full_tensor() == 12


def ignored_targets():
    for targets in ([1, -100, 2, 0], [-100, -100, 2, 0]):
        compare(F.cross_entropy, (logits(4, 3), Shard(0)), (on_device(targets), Shard(0)))
    assert bool(outcome("dtensor_mean")) == (compat.torch_matches("<2.14") and rank_device().type == "cpu")


def class_weights():
    rows = (logits(4, 3), Shard(0)), (on_device([1, 1, 2, 0]), Shard(0))
    compare(F.cross_entropy, *rows, (on_device([1.0, 5.0, 0.5]), Replicate()))


def ignored_pixels():
    targets = on_device([[[0, -100], [-100, -100]], [[1, 2], [0, 1]]])
    compare(F.cross_entropy, (logits(2, 3, 2, 2), Shard(0)), (targets, Shard(0)))


def equal_counts_keep_their_bits():
    rows = (logits(6, 3), Shard(0)), (on_device([1, 1, 2, 0, 0, 2]), Shard(0))
    for reduction in ("mean", "sum"):
        loss = functools.partial(F.cross_entropy, reduction=reduction)
        assert_same_bits_without("dtensor_mean", functools.partial(sharded_result, loss, *rows))


def ignored_targets_after_loss_parallel():
    with loss_parallel():
        pass
    ignored_targets()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def ignored_targets_compiled():
    rows = (logits(4, 3), Shard(0)), (on_device([1, -100, 2, 0]), Shard(0))
    compare(lambda x, targets: F.cross_entropy(x, targets), *rows, wrap=compiled)


def classes():
    return (logits(3, 4), Shard(1)), (on_device([3, -100, 0]), Replicate())


def plain_loss_parallel_keeps_its_bits():
    placed = classes()

    def run():
        with loss_parallel():
            return sharded_result(F.cross_entropy, *placed)

    assert_same_bits_without("loss_parallel_gradient", run)


def copied_log_probabilities_keep_their_bits():
    values, targets = classes()
    placed = (values[0].bfloat16(), values[1]), targets

    def cast():  # as `cross_entropy` does under CUDA's autocast
        with loss_parallel():
            return sharded_result(lambda x, t: F.nll_loss(x.log_softmax(1).float(), t), *placed)

    def offloaded():
        with loss_parallel(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return sharded_result(F.cross_entropy, *placed)

    for run in (cast, offloaded):
        assert_same_bits_without("loss_parallel_gradient", run)


def our_handlers_are_not_compiled_after_a_graph_break():
    def run(function, *placed):
        arguments, counter = [spread(*pair) for pair in placed], CompileCounter()
        eager = torch.compiler.disable(function, recursive=False)
        eager(*arguments)  # or Dynamo would compile DTensor's own first look at the op
        torch.compile(lambda: eager(*arguments), backend=counter)()
        assert counter.frame_count == 0

    run(lambda x, t: F.nll_loss(x, t), (logits(4, 3), Shard(0)), (on_device([1, 1, 2, 0]), Shard(0)))
    with loss_parallel():
        run(lambda x, t: x.log_softmax(1), *classes())


def distillation():
    teacher = logits(3, 4).detach().softmax(1)
    with loss_parallel():
        compare(lambda x, p: -(p * x.log_softmax(-1)).sum(), (logits(3, 4), Shard(1)), (teacher, Shard(1)))
    assert outcome("loss_parallel_gradient")


def log_probabilities_with_other_uses():
    def two_losses(x, targets):
        log_probabilities = x.log_softmax(1)
        smoothing = log_probabilities.square().sum()
        if isinstance(smoothing, DTensor):
            smoothing = smoothing.redistribute(placements=[Replicate()])
        return F.nll_loss(log_probabilities, targets) + smoothing

    with loss_parallel():
        compare(two_losses, *classes())
        compare(lambda x, targets: F.nll_loss(2 * x.log_softmax(1), targets), *classes())
        compare(F.nll_loss, *classes())


def through_local(x, between=lambda local: local, **options):
    total = x.sum()
    if not isinstance(total, DTensor):
        return between(total)
    return DTensor.from_local(between(total.to_local(**options)), total.device_mesh, [Partial()])


def partial_round_trip():
    compare(through_local, (logits(4), Shard(0)))
    assert ("would have" in outcome("dtensor_partial_gradient")) == BEFORE_2_11


def partial_through_plain_ops():
    doubled = functools.partial(through_local, between=lambda local: (2 * local).double()[None].float()[0])
    compare(doubled, (logits(4), Shard(0)))
    compare(doubled, (logits(4), Shard(0)), wrap=compiled)
    assert "not mended" not in outcome("dtensor_partial_gradient")


def partial_with_a_gradient_that_the_job_scales_itself():
    def halve_gradient(local):
        if BEFORE_2_11 and not local.grad_fn.name().startswith("Sum"):
            local.register_hook(lambda gradient: gradient / 2)
        return 3 * local

    compare(functools.partial(through_local, between=halve_gradient), (logits(4), Shard(0)))
    assert ("pass grad_placements" in outcome("dtensor_partial_gradient")) == BEFORE_2_11


def partial_with_its_own_gradient_placements():
    compare(functools.partial(through_local, grad_placements=[Replicate()]), (logits(4), Shard(0)))
    assert not outcome("dtensor_partial_gradient")


def a_compiled_wait_passes_its_gradient():
    def gather(x):
        return collectives.wait_tensor(collectives.all_gather_tensor_autograd(3 * x, 0, dist.group.WORLD))

    for function in (gather, compiled(gather)):
        x = logits(2)
        function(x).backward(on_device(torch.ones(4)))
        assert x.grad.tolist() == [6, 6]
    assert not outcome("collective_gradients")


def a_gradient_that_ends_at_a_collective_is_reported():
    x = logits(2)
    total = collectives.all_reduce(3 * x, "sum", dist.group.WORLD)
    x.sum().backward()
    assert not outcome("collective_gradients")  # so far it is only logged
    total.sum().backward()
    assert "goes no further" in outcome("collective_gradients") if BEFORE_2_11 else x.grad.tolist() == [7, 7]


def an_optimizer_that_a_collective_left_without_gradients_raises():
    compat.revert("collective_gradients")
    compat.apply("collective_gradients")
    x = logits(2)
    collectives.all_reduce(3 * x, "sum", dist.group.WORLD).sum().backward()
    if BEFORE_2_11:
        with pytest.raises(RuntimeError, match="the backward ended at a functional collective"):
            torch.optim.SGD([x]).step()
    else:
        assert x.grad.tolist() == [6, 6]


def a_collective_may_stop_a_gradient_on_purpose():
    compat.revert("collective_gradients")
    compat.apply("collective_gradients")
    student, teacher = logits(2), logits(2)
    optimizer, before = torch.optim.SGD([student, teacher], lr=1.0), student.detach().clone()
    target = collectives.all_reduce(3 * teacher, "sum", dist.group.WORLD)
    (student * target).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()  # as when a job skips a batch
    torch.testing.assert_close(student, before - target)


def all_reduce_averages():
    def mean(x):
        return collectives.all_reduce(x, "avg", dist.group.WORLD) + 0

    own = on_device([1.0 + dist.get_rank()])
    assert mean(own).item() == compiled(mean)(own).item() == 1.5
    dist.all_reduce(own, dist.ReduceOp.AVG, async_op=True).wait()
    assert own.item() == 1.5


failures, test_scenario = as_tests(
    [
        uneven_means,
        uneven_means_compiled,
        one_rank_takes_an_uneven_mean_alone,
        ignored_targets,
        class_weights,
        ignored_pixels,
        equal_counts_keep_their_bits,
        ignored_targets_after_loss_parallel,
        ignored_targets_compiled,
        plain_loss_parallel_keeps_its_bits,
        copied_log_probabilities_keep_their_bits,
        our_handlers_are_not_compiled_after_a_graph_break,
        distillation,
        log_probabilities_with_other_uses,
        partial_round_trip,
        partial_through_plain_ops,
        partial_with_a_gradient_that_the_job_scales_itself,
        partial_with_its_own_gradient_placements,
        a_compiled_wait_passes_its_gradient,
        a_gradient_that_ends_at_a_collective_is_reported,
        an_optimizer_that_a_collective_left_without_gradients_raises,
        a_collective_may_stop_a_gradient_on_purpose,
        all_reduce_averages,
    ]
)
