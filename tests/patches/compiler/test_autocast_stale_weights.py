"""One autocast block around a whole job gives what a block around each call does."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import compat


def autocast(device):
    return torch.autocast(device.type, torch.bfloat16)


def steps(kind, compiled=False):
    def job(model, loss):
        optimizer = kind(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            (value := loss(model)).backward()
            return value

        step = torch.compile(optimizer.step, backend="aot_eager") if compiled else None
        for _ in range(3):
            closure()
            step() if compiled else optimizer.step(closure)
        return loss(model)

    return job


def load(model, loss):
    loss(model)
    with contextlib.suppress(RuntimeError):
        model.load_state_dict({"weight": model.weight.detach() * 2})  # it lacks the bias
    return loss(model)


def average(model, loss):
    averaged = AveragedModel(model)
    loss(averaged)
    averaged.update_parameters(nn.Linear(4, 4, device=model.weight.device))
    return loss(averaged)


def from_a_vector(model, loss):
    loss(model)
    nn.utils.vector_to_parameters(torch.ones(20, device=model.weight.device), model.parameters())
    return loss(model)


JOBS = {
    "SGD": steps(torch.optim.SGD),
    "LBFGS": steps(torch.optim.LBFGS),
    "compiled step": steps(torch.optim.Adam, compiled=True),
    "load": load,
    "average": average,
    "vector": from_a_vector,
}


@pytest.mark.parametrize("job", JOBS)
def test_new_weights_are_seen(job, device):
    model, x = nn.Linear(4, 4, device=device), torch.rand(3, 4, device=device)

    def run(around_the_job):
        torch.manual_seed(1)
        with around_the_job:
            return JOBS[job](copy.deepcopy(model), autocast(device)(lambda m: m(x).float().square().sum()))

    want = run(contextlib.nullcontext())
    assert run(autocast(device)) != want
    compat.apply("autocast_stale_weights", strict=True)
    torch.compiler.reset()
    assert run(autocast(device)) == want


def test_the_cache_stays_on(device):
    compat.apply("autocast_stale_weights", strict=True)
    layer, x = nn.Linear(4, 4, bias=False, device=device), torch.rand(3, 4, device=device)
    with autocast(device):
        torch.optim.SGD(layer.parameters()).step()
        first, second = (layer(x).grad_fn.next_functions[1][0].next_functions[0][0] for _ in range(2))
    assert "ToCopy" in first.name()
    assert first is second


@pytest.mark.parametrize("saved", [torch.ops.aten.addmm.default, torch.ops.aten._to_copy.default], ids=str)
def test_another_model_steps_before_the_backward_of_a_selective_checkpoint(saved, device):
    model, x = nn.Sequential(nn.Linear(4, 4, device=device), nn.Tanh()), torch.rand(3, 4, device=device)
    policy = functools.partial(create_selective_checkpoint_contexts, [saved])
    compat.apply("autocast_stale_weights", strict=True)
    with autocast(device):
        want = torch.autograd.grad(model(x).sum(), model[0].weight)
        result = checkpoint(model, x, use_reentrant=False, context_fn=policy)
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
        torch.testing.assert_close(torch.autograd.grad(result.sum(), model[0].weight), want)
