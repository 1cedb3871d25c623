"""`ddp_dataclass_output` and `ddp_static_no_sync`, against the gradients of one process."""

import contextlib
import copy
import dataclasses
import functools
import gc
import types

import pytest
import torch
import torch.distributed as dist
from support.ranks import rank_device
from support.scenarios import as_tests, outcome
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    value: object


class Outputs(dict):
    pass


class Model(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.first, self.twice, self.unused, self.pack = (
            nn.Linear(3, 3),
            nn.Linear(3, 3),
            nn.Linear(1, 1),
            pack,
        )

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):  # what static_graph is for
            x = checkpoint(self.twice, x.tanh(), use_reentrant=True)
        return self.pack(x)


def batch(rank, number):
    return torch.linspace(-1, 1 + rank + number, 6, device=rank_device()).view(1, 2, 3)


def compare(
    pack=lambda x: x, unpack=lambda x: x, microbatches=(1, 1, 1), wrap=lambda model: model, bucket=1e-5
):
    whole, world = Model(pack).to(rank_device()), dist.get_world_size()
    model = DistributedDataParallel(copy.deepcopy(whole), static_graph=True, bucket_cap_mb=bucket)
    run = wrap(model)
    for count in microbatches:
        model.zero_grad()
        whole.zero_grad()
        for number in range(count):
            with model.no_sync() if number < count - 1 else contextlib.nullcontext():
                unpack(run(batch(dist.get_rank(), number))).square().sum().backward()
            for rank in range(world):
                (unpack(whole(batch(rank, number))).square().sum() / world).backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])


def healthy_outputs_are_left_alone():
    compare(lambda x: (2 * x, Box(x)), lambda output: output[0])
    assert not outcome("ddp_dataclass_output") and not outcome("ddp_static_no_sync")


def dataclass():
    compare(Box, lambda box: box.value)
    assert outcome("ddp_dataclass_output") and not outcome("ddp_static_no_sync")


def other_containers():
    compare(lambda x: Outputs(logits=[Box(x)]), lambda output: output["logits"][0].value)
    compare(lambda x: types.SimpleNamespace(logits=x), lambda output: output.logits)
    compare(lambda x: torch.distributions.Normal(x, 1.0), lambda output: output.mean)


def the_loss_comes_from_the_hidden_output_alone():
    compare(lambda x: (x.detach(), Box(x)), lambda output: output[1].value)


def a_view_that_the_caller_changes_in_place():
    compare(lambda x: Box((2 * x).view(-1)), lambda box: box.value.div_(2))


def no_sync_from_the_first_step():
    compare(microbatches=(2, 2, 2))
    compare(microbatches=(4, 1, 3))
    assert outcome("ddp_static_no_sync")


def one_backward_for_a_forward_under_no_sync_and_one_outside():
    whole = nn.Linear(3, 3).to(rank_device())
    model = DistributedDataParallel(copy.deepcopy(whole), static_graph=True)
    with model.no_sync():
        first = model(batch(dist.get_rank(), 0))
    (first + model(batch(dist.get_rank(), 1))).sum().backward()
    sum(whole(batch(rank, number)).sum() / 2 for rank in range(2) for number in range(2)).backward()
    torch.testing.assert_close(model.module.weight.grad, whole.weight.grad)
    assert not outcome("ddp_static_no_sync")


def no_sync_with_a_dataclass():
    compare(Box, lambda box: box.value, microbatches=(3, 3, 3))
    assert outcome("ddp_dataclass_output")


def no_sync_after_an_evaluation():
    def evaluated(model):
        with torch.no_grad(), model.no_sync():
            model(batch(0, 0))
        return model

    compare(microbatches=(1, 2, 2), wrap=evaluated)


def compiled():
    compare(Box, lambda box: box.value, (2, 2), lambda model: torch.compile(model, backend="eager"), 25)


class TwoOutputs(nn.Module):
    def __init__(self, pack_result, pack_features):
        super().__init__()
        self.first, self.head, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(1, 1)
        self.pack_result, self.pack_features = pack_result, pack_features

    def forward(self, x):
        features = self.first(x).tanh()
        self.loss = self.head(features).square().sum()
        return self.pack_result(self.loss), self.pack_features(features)


def same(x):
    return x


def nothing(x):
    return None


def train(
    backward, pack_result=same, pack_features=Box, update=lambda optimizer: optimizer.step(), **options
):
    """`backward(model, x, rank)` makes a rank's calls of one step."""
    whole, world = TwoOutputs(pack_result, pack_features).to(rank_device()), dist.get_world_size()
    model = DistributedDataParallel(copy.deepcopy(whole), static_graph=True, **options)
    whole.no_sync, whole.module = contextlib.nullcontext, types.SimpleNamespace()
    whole.register_forward_hook(lambda *_: setattr(whole.module, "loss", whole.loss))
    ours = torch.optim.SGD(model.parameters(), lr=0.01)
    theirs = torch.optim.SGD(whole.parameters(), lr=0.01 / world)
    for number in range(3):
        backward(model, batch(dist.get_rank(), number).requires_grad_(), dist.get_rank())
        for rank in range(world):
            backward(whole, batch(rank, number).requires_grad_(), rank)
        for optimizer in (ours, theirs):
            update(optimizer)
            optimizer.zero_grad()
    torch.testing.assert_close(list(model.parameters()), list(whole.parameters()))


def an_input_gradient_of_a_dataclass_field():
    def backward(model, x, rank):
        loss, box = model(x)
        torch.autograd.grad(box.value.sum(), x, retain_graph=True)
        loss.backward()

    train(backward)
    assert not outcome("ddp_dataclass_output")


def an_input_gradient_of_a_plain_output_on_one_rank():
    def backward(model, x, rank):
        loss, _ = model(x)
        if rank == 0:
            torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()

    train(backward)
    assert bool(outcome("ddp_dataclass_output")) == (dist.get_rank() == 0)


def a_backward_with_inputs():
    train(lambda model, x, rank: model(x)[0].backward(inputs=list(model.parameters())))


def a_second_loss_on_one_rank():
    def backward(model, x, rank):
        loss, box = model(x)
        if rank == 0:
            box.value.sum().backward(retain_graph=True)
        (loss if isinstance(loss, torch.Tensor) else loss.value).backward()

    train(backward)
    assert not outcome("ddp_dataclass_output")
    train(backward, Box)


def from_the_module(model, x, rank):
    model(x)
    model.module.loss.backward()


def a_loss_that_the_module_keeps():
    for pack_features in (nothing, same, Box):
        train(from_the_module, nothing, pack_features)


def a_missed_backward_whose_gradients_are_clipped_raises():
    def clip_and_step(optimizer):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
        optimizer.step()

    with pytest.raises(RuntimeError, match="gradients were changed before they could be averaged"):
        train(from_the_module, nothing, nothing, clip_and_step)


def a_missed_backward_in_a_closure_raises():
    model = DistributedDataParallel(TwoOutputs(nothing, nothing).to(rank_device()), static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    closure = functools.partial(from_the_module, model, batch(dist.get_rank(), 0), None)
    optimizer.step(closure)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="updated their weights with different gradients"):
        optimizer.step(closure)


def a_missed_backward_of_one_of_two_optimizers_raises():
    model = DistributedDataParallel(TwoOutputs(same, Box).to(rank_device()), static_graph=True)
    _loss, box = model(batch(dist.get_rank(), 0))
    box.value.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="before the rest has gradients"):
        torch.optim.SGD(model.module.first.parameters()).step()


def a_module_outlives_its_wrapper():
    module = TwoOutputs(nothing, nothing).to(rank_device())
    model = DistributedDataParallel(module, static_graph=True)
    model(batch(0, 0))
    reducer = model.reducer
    del model
    gc.collect()
    reducer._remove_autograd_hooks()
    module.loss.backward()
    wanted = module.head.bias.detach() - module.head.bias.grad
    torch.optim.SGD(module.parameters(), lr=1).step()
    torch.testing.assert_close(module.head.bias, wanted)


def accumulate(counts):
    def backward(model, x, rank):
        for _ in range(counts[rank]):
            with model.no_sync():
                model(x)[0].backward()
        model(x)[0].backward()

    return backward


def ranks_with_different_numbers_of_microbatches():
    train(accumulate([2, 0]))


def no_sync_with_find_unused_parameters():
    train(accumulate([2, 2]), find_unused_parameters=True)


def the_calls_of_a_pipeline_stage():
    def backward(count, model, x, rank):
        with model.no_sync():
            *earlier, last = [model(x * number)[0] for number in range(1, count + 1)]
            for loss in earlier:
                loss.backward()
        if isinstance(model, DistributedDataParallel):
            model.reducer.prepare_for_backward([last])
        last.backward()

    for count in (1, 3):
        train(functools.partial(backward, count))


failures, test_scenario = as_tests(
    [
        healthy_outputs_are_left_alone,
        dataclass,
        other_containers,
        the_loss_comes_from_the_hidden_output_alone,
        a_view_that_the_caller_changes_in_place,
        no_sync_from_the_first_step,
        one_backward_for_a_forward_under_no_sync_and_one_outside,
        no_sync_with_a_dataclass,
        no_sync_after_an_evaluation,
        compiled,
        a_module_outlives_its_wrapper,
        an_input_gradient_of_a_dataclass_field,
        an_input_gradient_of_a_plain_output_on_one_rank,
        a_backward_with_inputs,
        a_second_loss_on_one_rank,
        a_loss_that_the_module_keeps,
        a_missed_backward_whose_gradients_are_clipped_raises,
        a_missed_backward_in_a_closure_raises,
        a_missed_backward_of_one_of_two_optimizers_raises,
        ranks_with_different_numbers_of_microbatches,
        no_sync_with_find_unused_parameters,
        the_calls_of_a_pipeline_stage,
    ]
)
