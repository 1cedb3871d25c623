import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import compat


@pytest.fixture(autouse=True)
def patched():
    compat.apply("unfrozen_parameter", strict=True)


def gradients(run, tensors, device):
    run(torch.ones(3, 4, device=device, requires_grad=True)).sum().backward()
    found = [each.grad for each in tensors]
    for each in tensors:
        each.grad = None
    return found


@pytest.mark.parametrize("by_block", [False, True])
def test_blocks_that_are_unfrozen_one_by_one_get_eagers_gradients(by_block, device):
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = nn.Sequential(*(Block(4, 4) for _ in range(3))).to(device).requires_grad_(False)
    reference = copy.deepcopy(model)
    run = model if by_block else torch.compile(model, backend="aot_eager", fullgraph=True)
    for block in model if by_block else ():
        block.compile(backend="aot_eager", fullgraph=True)
    for place in (None, 2, 1, 0):
        for each in (model, reference) if place is not None else ():
            each[place].requires_grad_(True)
        torch.testing.assert_close(
            gradients(run, list(model.parameters()), device),
            gradients(reference, list(reference.parameters()), device),
        )


@pytest.mark.parametrize("turns_gradients_on", [False, True])
def test_a_plain_tensor_in_a_dict(turns_gradients_on, device):
    tensors = {"scale": torch.ones(4, device=device)}

    @torch.compile(backend="aot_eager", fullgraph=True)
    def scaled(x):
        with torch.enable_grad():
            return x * tensors["scale"]

    def run(x):
        with torch.set_grad_enabled(not turns_gradients_on):
            return scaled(x)

    assert gradients(run, [tensors["scale"]], device) == [None]
    tensors["scale"].requires_grad = True
    assert gradients(run, [tensors["scale"]], device)[0].tolist() == [3.0] * 4


@pytest.mark.skipif(compat.torch_matches(">=2.12"), reason="torch itself compiles again")
@pytest.mark.parametrize("is_trained", [False, True], ids=["unfrozen in an evaluation", "frozen in training"])
def test_a_job_that_stock_gets_right_compiles_once(is_trained, device):
    layer, counter = nn.Linear(4, 4).to(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter)
    for requires_grad in (is_trained, not is_trained):
        layer.weight.requires_grad_(requires_grad)
        with torch.set_grad_enabled(is_trained):
            compiled(torch.ones(4, device=device))
    assert counter.frame_count == 1
